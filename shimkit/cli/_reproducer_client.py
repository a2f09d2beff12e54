"""Runs reproducers through a server process, each in a folder of its own and under a deadline."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal, NamedTuple

from shimkit._core import settings
from shimkit._rigs.reproducing import offline_environment

_SERVER = "shimkit.cli._reproducer_server"


class Run(NamedTuple):
    outcome: Literal["fault", "healthy", "error"]
    saw: str


class Reproducers:
    """Close it when done. `preload` names the modules that all the runs will import."""

    def __init__(self, preload: list[str], timeout: float) -> None:
        self._preload = preload
        self._timeout = timeout
        self._server: _Server | None = None

    def run(self, patch_id: str, *, on: bool) -> Run:
        self._server = self._server or _Server(self._preload)
        try:
            return self._server.run(patch_id, on, self._timeout)
        finally:
            if not self._server.is_idle:
                self.close()

    def close(self) -> None:
        if self._server:
            self._server.stop()
            self._server = None


class _Server:
    def __init__(self, preload: list[str]) -> None:
        self.is_idle = True
        self._scratch = Path(tempfile.mkdtemp(prefix="shimkit-"))
        self._log = self._scratch / "output.log"
        environment = _environment(str(self._scratch))
        self._cache = environment["HF_HOME"]
        with self._log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", _SERVER, str(self._scratch), *preload],
                cwd=self._scratch,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def run(self, patch_id: str, on: bool, timeout: float) -> Run:
        self.is_idle = False
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        (folder / "work").mkdir()
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # A server that has died is reported below.
            self._process.stdin.write(json.dumps([patch_id, on, folder.name]).encode() + b"\n")
            self._process.stdin.flush()
        deadline, status = time.monotonic() + timeout, folder / "status"
        while not status.exists() and self._process.poll() is None:
            if time.monotonic() > deadline:
                return Run("error", f"no result within {timeout:g} s")
            time.sleep(0.005)
        self.is_idle = status.exists()
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        # Nothing that one run has logged or cached may reach the next.
        self._log.write_bytes(b"")
        shutil.rmtree(self._cache, ignore_errors=True)
        if (folder / "report").exists():
            return Run(*json.loads((folder / "report").read_text()))
        code = status.read_text() if self.is_idle else self._process.returncode
        return Run("error", f"exit status {code}: {last_line}")

    def stop(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # Time for it to kill a run.
            self._process.wait(0 if self.is_idle else 5)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if hasattr(os, "killpg"):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        self._process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _environment(scratch: str) -> dict[str, str]:
    # The same copies must be found from the scratch folder, also those in a checkout.
    path = [os.path.abspath(entry) for entry in sys.path]
    return os.environ | {
        settings.DISABLE: "all",
        settings.ENABLE: "",
        settings.STRICT: "",
        "PYTHONPATH": os.pathsep.join(path),
        "TMPDIR": scratch,
        **offline_environment(scratch),
    }
