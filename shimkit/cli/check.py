"""`shimkit check`: shows each fault on the installed library, and shows it gone."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from shimkit._core import settings
from shimkit._core.patch import Patch, all_patches
from shimkit._core.status import record_of
from shimkit._rigs.reproducing import offline_environment
from shimkit.cli._text import UsageError, fill, paint, selected_ids


class Run(NamedTuple):
    outcome: str  # fault, healthy or error
    saw: str


class Result(NamedTuple):
    id: str
    verdict: str
    reason: str
    off: str | None = None
    on: str | None = None


def main(patterns: list[str], timeout: float, *, as_json: bool) -> int:
    if not 0 < timeout < float("inf"):
        raise UsageError(f"--timeout must be a positive number of seconds, not {timeout}")
    ids = selected_ids(patterns or ["all"])
    chosen = [patch for patch in all_patches() if patch.id in ids]
    present = [patch for patch in chosen if record_of(patch).state != "not-installed"]
    results = []
    for patch in chosen:
        if patch not in present:
            results.append(Result(patch.id, "skipped", f"{patch.library.name} is not installed"))
            continue
        progress = f"[{present.index(patch) + 1}/{len(present)}] {patch.id}"
        print(progress, file=sys.stderr if as_json else sys.stdout, flush=True)
        results.append(check(patch, timeout))
        if not as_json:
            _show(results[-1])
    if as_json:
        print(json.dumps([result._asdict() for result in results], indent=2))
    else:
        if absent := {patch.library.name for patch in chosen if patch not in present}:
            print(fill(", ".join(sorted(absent)), "Skipped, not installed: "))
        counts = Counter(result.verdict for result in results)
        print(", ".join(f"{counts[v]} {v}" for v in ("fixed", "not-needed", "broken", "skipped")))
    return int(any(result.verdict == "broken" for result in results))


def check(patch: Patch, timeout: float) -> Result:
    if missing := [name for name in patch.needs if importlib.util.find_spec(name) is None]:
        return Result(patch.id, "skipped", f"the reproducer needs {' and '.join(missing)}")
    record = record_of(patch)
    if record.state == "not-affected":
        return Result(patch.id, "skipped", record.reason)
    off, on = _run(patch, timeout, on=False), _run(patch, timeout, on=True)
    if "error" in (off.outcome, on.outcome):
        verdict, reason = "broken", "the reproducer could not tell"
    elif on.outcome == "fault":
        verdict, reason = "broken", "the fault shows with the patch on"
    elif off.outcome == "fault":
        verdict, reason = "fixed", "the fault shows with the patch off, and is gone with it on"
    else:
        verdict, reason = "not-needed", "the fault does not show here"
    return Result(patch.id, verdict, reason, off.saw, on.saw)


def _show(result: Result) -> None:
    for label, saw in (("off", result.off), ("on", result.on)):
        if saw is not None:
            print(fill(saw, f"  {label + ':':<5}"))
    why = "" if result.verdict in ("fixed", "not-needed") else f": {result.reason}"
    print(f"  {paint(result.verdict)}{why}\n", flush=True)


def _run(patch: Patch, timeout: float, *, on: bool) -> Run:
    with tempfile.TemporaryDirectory(prefix="shimkit-", ignore_cleanup_errors=True) as scratch:
        report, log = Path(scratch, "report.json"), Path(scratch, "output.log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "shimkit.cli._reproduce", patch.id, str(report)],
                cwd=scratch,
                env=_environment(patch, scratch, on=on),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            return Run("error", f"no result within {timeout:g} s")
        finally:
            _kill_with_descendants(process)
        if report.exists():
            return Run(*json.loads(report.read_text()))
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        return Run("error", f"exit status {process.returncode}: {last_line}")


def _environment(patch: Patch, scratch: str, *, on: bool) -> dict[str, str]:
    """Differ only in this patch; the others keep their defaults, whatever the user has set."""
    # The same copies must be found from the scratch folder, also those in a checkout.
    path = [os.path.abspath(entry) for entry in sys.path]
    return os.environ | {
        settings.DISABLE: "" if on else patch.id,
        settings.ENABLE: patch.id if on else "",
        settings.STRICT: "",
        "PYTHONPATH": os.pathsep.join(path),
        **offline_environment(scratch),
    }


def _kill_with_descendants(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg"):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    process.wait()
