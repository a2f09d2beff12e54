"""The process below `shimkit check`: imports a library once, and forks for each reproducer run.

It imports with every patch off, so a run with its patch off has never had that patch. Requests come
on standard input, one a line. When that input ends, whatever is running is killed.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import shutil
import signal
import sys
from pathlib import Path

import shimkit
from shimkit._core import settings
from shimkit._core.arming import ARMING
from shimkit._core.errors import describe
from shimkit._core.patch import Patch
from shimkit._core.rebinding import PARTIALS
from shimkit._core.registry import REGISTRY

# Elsewhere, forking after these libraries' imports is unsafe or impossible: a server runs once.
CAN_FORK = sys.platform == "linux"


def serve(scratch: Path, preload: list[str]) -> None:
    if CAN_FORK:
        _do_shared_work(preload)
    for line in iter(sys.stdin.readline, ""):
        patch_id, is_on, name = json.loads(line)
        folder = scratch / name
        if not CAN_FORK:
            return _run(patch_id, is_on, folder)
        status = _wait_for(_fork_run(patch_id, is_on, folder))
        if status is None:
            break
        _publish(folder / "status", str(status))
    shutil.rmtree(scratch, ignore_errors=True)  # In case `shimkit check` was killed outright.
    return None


def _do_shared_work(preload: list[str]) -> None:
    for name in preload:
        with contextlib.suppress(Exception):  # The reproducer will meet the same error.
            importlib.import_module(name)
    shimkit.status()
    # A collection in a forked run would copy every page that holds one of these objects.
    gc.freeze()
    PARTIALS.find()


def _fork_run(patch_id: str, is_on: bool, folder: Path) -> int:
    if child := os.fork():
        with contextlib.suppress(OSError):  # Both sides do it, so neither has to wait.
            os.setpgid(child, child)
        return child
    status = 0
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _run(patch_id, is_on, folder)
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os._exit(status)


def _wait_for(child: int) -> int | None:
    """Return the run's exit status, or None if our input has ended first. Kill what it leaves."""
    try:
        while not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if select.select([sys.stdin], [], [], 0.01)[0]:
                return None
    finally:
        with contextlib.suppress(OSError):
            os.killpg(child, signal.SIGKILL)
        _, status = os.waitpid(child, 0)
    return os.waitstatus_to_exitcode(status)


def _run(patch_id: str, is_on: bool, folder: Path) -> None:
    """The two runs differ only in this patch; the others keep their defaults."""
    os.chdir(folder / "work")
    patch = next(patch for patch in REGISTRY.all_patches() if patch.id == patch_id)
    os.environ[settings.DISABLE] = "" if is_on else patch_id
    os.environ[settings.ENABLE] = patch_id if is_on else ",".join(patch.requires)
    ARMING.follow_settings()
    _publish(folder / "report", json.dumps(_observe(patch)))


def _observe(patch: Patch) -> tuple[str, str]:
    assert patch.reproduce is not None
    try:
        seen = patch.reproduce()
        outcome, saw = "fault" if seen.fault else "healthy", str(seen.text)
    except Exception as error:  # noqa: BLE001 - whatever it is, it is not evidence
        outcome, saw = "error", describe(error)
    record = next(record for record in shimkit.status() if record.id == patch.id)
    return ("error", record.reason) if record.state == "failed" else (outcome, saw)


def _publish(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text)
    partial.rename(path)


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2:])
