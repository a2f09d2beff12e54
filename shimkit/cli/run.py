"""`shimkit run`: becomes the command, so streams, signals and the exit code are its own."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from shimkit.cli._text import UsageError

_BOOT = str(Path(__file__).parents[1] / "_core" / "boot")


def main(words: list[str]) -> int:
    command = words[1:] if words[:1] == ["--"] else words
    if not command or not command[0]:
        raise UsageError("run needs a command, as in: shimkit run torchrun train.py")
    if not start_up_hook_works():
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT, os.getenv("PYTHONPATH")]))
    elif (python := _python_behind(command[0])) and not start_up_hook_works(python):
        print(f"shimkit: not installed for {python}, so the job runs unpatched", file=sys.stderr)
    try:
        if os.name == "nt":  # Its exec returns to the shell at once.
            return subprocess.call(command)
        # Python ignores these two, and the command would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        why = "command not found" if missing else error.strerror
        print(f"shimkit: cannot run {command[0]}: {why}", file=sys.stderr)
        return 127 if missing else 126


def _python_behind(program: str) -> str | None:
    """Return the interpreter that `program` is or names on its first line, if that is not ours."""
    path = shutil.which(program) or ""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if (first_line := file.readline(512)).startswith(b"#!"):
            path = shutil.which(os.fsdecode((first_line[2:].split() or [b""])[-1])) or ""
    is_foreign = Path(path).parent != Path(sys.executable).parent
    return path if is_foreign and Path(path).name.startswith("python") else None


def start_up_hook_works(python: str = sys.executable) -> bool:
    """Ask a fresh Python whether it arms itself."""
    probe = [python, "-c", "import sys; sys.exit('shimkit' not in sys.modules)"]
    finished = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return finished.returncode == 0
