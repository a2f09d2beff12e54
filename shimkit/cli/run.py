"""`shimkit run`: becomes the command, so streams, signals and the exit code are its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from shimkit.cli._text import UsageError

_BOOT = str(Path(__file__).parents[1] / "_boot")


def main(words: list[str]) -> int:
    command = words[1:] if words[:1] == ["--"] else words
    if not command or not command[0]:
        raise UsageError("run needs a command, as in: shimkit run torchrun train.py")
    if not start_up_hook_works():
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT, os.getenv("PYTHONPATH")]))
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


def start_up_hook_works() -> bool:
    """Ask a fresh Python whether it arms itself."""
    probe = [sys.executable, "-c", "import sys; sys.exit('shimkit' not in sys.modules)"]
    finished = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return finished.returncode == 0
