"""Finds the checkpoints at a path, and has the right reader read each."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from shimkit._inspect import inert
from shimkit._inspect.checkpoint import EARLIER, Checkpoint, Verdict
from shimkit._inspect.trainers import accelerate, lightning, states, torchtitan, transformers, verl
from shimkit._inspect.upgrades import judge_upgrade

_READERS = (
    transformers.read,
    accelerate.read,
    lightning.read,
    verl.read,
    torchtitan.read,
    transformers.read_unfinished,
)
_TRAINERS_FILES = [
    name for each in (transformers, accelerate, lightning, verl, torchtitan) for name in each.FILES
]
_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".pkl", ".pickle", ".json")
_NAMED_SO = re.compile(r"ckpt|checkpoint", re.IGNORECASE)
_NAMED_LAST = re.compile(r"ckpt|checkpoint|last|latest|final", re.IGNORECASE)
_DEPTH = 4  # Such as outputs/lightning_logs/version_0/checkpoints.


class NoCheckpointError(ValueError):
    """The message says what is at the path instead."""


def checkpoints_at(path: Path) -> list[Checkpoint]:
    """Return one checkpoint, or those of a run's folder with the newest last."""
    if path.is_file():
        is_trainers = any(fnmatch.fnmatch(path.name, each) for each in _TRAINERS_FILES)
        found = (is_trainers and _read_around(path)) or _read_file(path, is_asked_for=True)
        if not found:
            raise NoCheckpointError(
                "is no checkpoint: it is not a file of torch.save, and no pickle or JSON file "
                "that holds the state of a stream or a loader"
            )
        return [found]
    if not path.is_dir():
        raise NoCheckpointError("is neither a file nor a folder")
    if not (checkpoints := list(_search(path, _DEPTH)) or list(filter(None, [_read_around(path)]))):
        raise NoCheckpointError(f"is no checkpoint, and has none within {_DEPTH} levels of folders")
    return sorted(checkpoints, key=_age)


def _read_around(part: Path) -> Checkpoint | None:
    """Read the checkpoint that a file or folder belongs to. verl's weights lie a level deeper."""
    folder = part.parent
    return _read_folder(folder.parent if folder.name in verl.ROLES else folder)


def _age(checkpoint: Checkpoint) -> tuple[float, float]:
    """A copy changes the times, so they only count where a step is not to be had."""
    named = re.findall(r"\d+", checkpoint.path.stem)
    # A last.ckpt that does not open is the newest, and a stray file is not.
    unnumbered = float("inf") if _NAMED_LAST.search(checkpoint.path.name) else -1
    step = int(named[-1]) if named else unnumbered
    return step if checkpoint.step is None else checkpoint.step, checkpoint.path.stat().st_mtime


def _search(folder: Path, depth: int) -> Iterator[Checkpoint]:
    if own := _read_folder(folder):
        yield own
        return
    for path in sorted(folder.iterdir()) if depth else ():
        if path.name.startswith(".") or not os.access(path, os.R_OK):
            continue
        if path.is_dir():
            yield from _search(path, depth - 1)
        elif path.is_file() and (found := _read_file(path, is_asked_for=False)):
            yield found


def _read_folder(folder: Path) -> Checkpoint | None:
    return _judged(folder, lambda: next(filter(None, (read(folder) for read in _READERS)), None))


def _read_file(file: Path, *, is_asked_for: bool) -> Checkpoint | None:
    """Among a run's files, one without a position counts only if it is named as a checkpoint."""
    suffix = file.suffix.lower()
    is_named_so = bool(_NAMED_SO.search(file.name)) and (suffix in _SUFFIXES[:3] or not suffix)
    if not (is_asked_for or is_named_so or suffix in _SUFFIXES):
        return None
    checkpoint = Checkpoint(file, "saved state")
    try:
        content = inert.load(file)
    except inert.DamagedError as error:
        checkpoint.fail(file, str(error))
        return checkpoint if is_asked_for or is_named_so or suffix in _SUFFIXES[:3] else None

    def read() -> Checkpoint | None:
        is_torchs = content is not None and inert.is_torch_file(file)
        if lightning.is_trainers(content):
            lightning.read_trainers(checkpoint, content, ranks=None)
        elif states.states_in(content) or (is_torchs and (is_asked_for or is_named_so)):
            states.read(checkpoint, content)
        elif suffix in _SUFFIXES[:3] and not file.stat().st_size:
            checkpoint.fail(file, "is empty")
        else:
            return None
        return checkpoint

    return _judged(file, read)


def _judged(path: Path, read: Callable[[], Checkpoint | None]) -> Checkpoint | None:
    """What the readers of a resume cannot make sense of, a resume fails on too."""
    try:
        if checkpoint := read():
            judge_upgrade(checkpoint)
        return checkpoint
    except inert.DamagedError as error:
        text, remedy = f"a saved state {error}.", EARLIER
    except ValueError as error:
        text, remedy = str(error), ""
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        text, remedy = f"its contents are not as their writer leaves them ({error!r}).", EARLIER
    damaged = Checkpoint(path, "checkpoint")
    damaged.find("files", Verdict.FAILS, text, remedy)
    return damaged
