"""`shimkit check`: shows each fault on the installed library, and shows it gone."""

import contextlib
import importlib.util
import itertools
import json
import signal
import sys
from collections import Counter
from collections.abc import Callable, Generator
from typing import NamedTuple

from shimkit._core.patch import Patch
from shimkit._core.registry import REGISTRY
from shimkit._core.status import Record, records
from shimkit.cli._reproducer_client import Reproducers
from shimkit.cli._text import UsageError, fill, paint, selected_ids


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
    chosen = [record for record in records() if record.id in ids or not patterns]
    present = [record.id for record in chosen if record.state != "not-installed"]

    def show_progress(record: Record) -> None:
        if record.id in present:
            progress = f"[{present.index(record.id) + 1}/{len(present)}] {record.id}"
            print(progress, file=sys.stderr if as_json else sys.stdout, flush=True)

    _clean_up_on_termination()
    results = []
    with contextlib.closing(check(chosen, timeout, show_progress)) as each_result:
        for result in each_result:
            results.append(result)
            if result.id in present and not as_json:
                _show(result)
    if as_json:
        print(json.dumps([result._asdict() for result in results], indent=2))
    else:
        if absent := {record.library for record in chosen if record.id not in present}:
            print(fill(", ".join(sorted(absent)), "Skipped, not installed: "))
        counts = Counter(result.verdict for result in results)
        print(", ".join(f"{counts[v]} {v}" for v in ("fixed", "not-needed", "broken", "skipped")))
    return int(any(result.verdict == "broken" for result in results))


def check(
    chosen: list[Record], timeout: float, on_start: Callable[[Record], None] = lambda record: None
) -> Generator[Result, None, None]:
    """Yield each record's result. The patches of one library share one import of it."""
    patches = {patch.id: patch for patch in REGISTRY.all_patches()}

    def server_of(record: Record) -> tuple[str, bool]:
        return record.library, record.id in patches and REGISTRY.is_outside(patches[record.id])

    for (_, is_outside), group in itertools.groupby(chosen, server_of):
        own = {record: _without_running(record, patches.get(record.id)) for record in group}
        to_run = [patches[record.id] for record, result in own.items() if result is None]
        # An outside patch may have to be there as its library is imported.
        preload = [] if is_outside else [m for p in to_run for m in (*p.needs, *p.modules)]
        with contextlib.closing(Reproducers(list(dict.fromkeys(preload)), timeout)) as reproducers:
            for record, result in own.items():
                on_start(record)
                yield result or _run_off_and_on(record, reproducers)


def _without_running(record: Record, patch: Patch | None) -> Result | None:
    if record.state == "not-installed":
        return Result(record.id, "skipped", f"{record.library} is not installed")
    if patch is None:
        return Result(record.id, "broken", record.reason)
    if patch.reproduce is None:
        return Result(record.id, "skipped", "the patch has no reproducer")
    if missing := [name for name in patch.needs if not _is_installed(name)]:
        return Result(record.id, "skipped", f"the reproducer needs {' and '.join(missing)}")
    if record.state == "not-affected":
        return Result(record.id, "skipped", record.reason)
    return None


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def _run_off_and_on(record: Record, reproducers: Reproducers) -> Result:
    off, on = reproducers.run(record.id, on=False), reproducers.run(record.id, on=True)
    if record.state == "fixed-upstream" and off.outcome == on.outcome == "error":
        # The patch stays out, and later releases are free to drop what its reproducer calls.
        verdict, reason = "skipped", "fixed upstream, and the reproducer does not run here"
    elif "error" in (off.outcome, on.outcome):
        verdict, reason = "broken", "the reproducer could not tell"
    elif on.outcome == "fault":
        verdict, reason = "broken", "the fault shows with the patch on"
    elif off.outcome == "fault":
        verdict, reason = "fixed", "the fault shows with the patch off, and is gone with it on"
    else:
        verdict, reason = "not-needed", "the fault does not show here"
    return Result(record.id, verdict, reason, off.saw, on.saw)


def _show(result: Result) -> None:
    for label, saw in (("off", result.off), ("on", result.on)):
        if saw is not None:
            print(fill(saw, f"  {label + ':':<5}"))
    why = "" if result.verdict in ("fixed", "not-needed") else f": {result.reason}"
    print(f"  {paint(result.verdict)}{why}\n", flush=True)


def _clean_up_on_termination() -> None:
    """By default these signals end Python without running any `finally`."""
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda number, frame: sys.exit(128 + number))
