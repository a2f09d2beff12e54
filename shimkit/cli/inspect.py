"""`shimkit inspect`: turns what was typed into a path, and a verdict into an exit code."""

import difflib
import json
import os
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from shimkit._inspect import report
from shimkit._inspect.search import NoCheckpointError, checkpoints_at
from shimkit.cli._text import UsageError


def main(typed: str, *, as_json: bool) -> int:
    try:
        path = _path_of(typed)
        checkpoints = checkpoints_at(path)
    except NoCheckpointError as error:
        raise UsageError(report.printable(f"{typed} {error}")) from None
    except OSError as error:
        name = error.filename or typed
        raise UsageError(report.printable(f"cannot read {name}: {error.strerror}")) from None
    if as_json:
        print(json.dumps(report.records(checkpoints, path), indent=2, default=str))
    else:
        print(report.text(checkpoints, path))
    return int(checkpoints[-1].verdict.ok is False)  # A job resumes from its newest.


def _path_of(typed: str) -> Path:
    text = typed if os.path.lexists(typed) else typed.strip().strip("'\"")
    if not text:
        raise UsageError("the path is empty: give a checkpoint, or a run's output folder")
    if text.startswith("file://"):
        text = url2pathname(urlparse(text).path)
    elif "://" in text:
        raise NoCheckpointError("is not on this machine: copy or mount it first")
    path = Path(os.path.expanduser(text))
    if not path.exists():
        raise NoCheckpointError(_why_absent(path))
    # A trainer's folder is known by its name, which `.` or a link such as `latest` hides.
    return path.resolve() if path.name in ("", "..") or path.is_symlink() else path


def _why_absent(path: Path) -> str:
    if path.is_symlink():
        return f"is a link to {os.readlink(path)}, which does not exist"
    names = os.listdir(path.parent) if path.parent.is_dir() else []
    near = difflib.get_close_matches(path.name, names, n=1)
    return "does not exist" + "".join(f". Did you mean {path.parent / name}?" for name in near)
