"""Makes a loaded state count for exactly one pass of a `StatefulDataLoader`, in its own epoch.

A bare `datasets` stream leaves both to its caller. A trainer's patch calls `resume_from` after it
has loaded a position, and the loader's next passes are then those of the uninterrupted job.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from shimkit._core.patch import Patch, Upstream
from shimkit._streams.epochs import advance_epoch
from shimkit._streams.loader_state import (
    FINISHED,
    LOADER_MODULE,
    Position,
    batches_in,
    stream_epoch_in,
)
from shimkit._streams.pipeline import State, is_a
from shimkit._streams.random_state import keeping_torch_generator

NO_PEEK = -1
_WRAPPER_DEPTH = 3


@dataclass
class _Resume:
    position: Position
    peek: int
    pass_is_over: bool
    began_at: int | None = None  # The loader's count of batches when the resumed pass began.


_resumes: WeakKeyDictionary[Any, _Resume] = WeakKeyDictionary()


def follow_resumed_passes(patch: Patch) -> None:
    """Declare the wrapper that `resume_from` needs. It runs once for all such patches."""
    patch.wraps(LOADER_MODULE, "StatefulDataLoader.__iter__")(_start_pass)


def resume_from(loader: Any, position: Position, *, peek: int = 1) -> None:
    """Follow the position that `loader` has just loaded.

    A first pass that is dropped after at most `peek` batches was only a look at the data.
    """
    state = position["state"]
    streams, epoch = streams_in(loader.dataset), stream_epoch_in(state)
    if len(streams) == 1 and epoch is not None:
        advance_epoch(streams[0], epoch)
    _resumes[loader] = _Resume(position, peek, state[FINISHED])


def end_resumed_pass(loader: Any) -> None:
    """Say that the trainer had left the pass of the loaded position, whatever remained of it."""
    if resume := _resumes.get(loader):
        resume.pass_is_over = True


def pending_position(loader: Any) -> Position | None:
    """Return the position that was loaded, until a pass starts from it."""
    resume = _current_resume(loader)
    return resume.position if resume and resume.began_at is None else None


def is_stream(dataset: Any) -> bool:
    return is_a(dataset, "IterableDataset") and "_ex_iterable" in getattr(dataset, "__dict__", ())


def streams_in(dataset: Any, depth: int = _WRAPPER_DEPTH) -> list[Any]:
    """Return the `datasets` streams that a dataset is, or holds through other iterable datasets."""
    if is_stream(dataset):
        return [dataset]
    if not (depth and is_a(dataset, "IterableDataset")):
        return []
    held = getattr(dataset, "__dict__", {}).values()
    return [stream for value in held for stream in streams_in(value, depth - 1)]


def _current_resume(loader: Any) -> _Resume | None:
    resume, loaded = _resumes.get(loader), loader.next_iter_state
    if resume and loaded is not None and loaded is not resume.position["state"]:
        del _resumes[loader]  # Someone has loaded another state since.
        return None
    return resume


def _start_pass(upstream: Upstream, self: Any) -> Any:
    resume = _current_resume(self)
    if resume is None:
        return upstream(self)
    if resume.began_at is None and resume.pass_is_over:
        with keeping_torch_generator():
            self.state_dict()  # Makes the iterator that hands the state to the dataset and sampler.
        self._initial_iter_for_state_dict = False
    elif resume.began_at is None or _was_a_peek(self._iterator, resume):
        # The uninterrupted job made this pass's iterator, which draws a seed, before it saved.
        with keeping_torch_generator():
            batches = upstream(self)
            if resume.began_at is None:
                _mend_count(batches, resume.position["state"])
                discard(batches, resume.position["skip"])
        resume.began_at = batches._num_yielded
        return batches
    del _resumes[self]
    return _start_whole_pass(upstream, self)


def _mend_count(batches: Any, state: State) -> None:
    """torchdata replays a dataset that has no state, and counts those batches a second time."""
    excess = batches._num_yielded - batches_in(state)
    batches._num_yielded -= excess
    if excess and (snapshot := getattr(batches, "_snapshot", None)):
        batches._snapshot = snapshot | {"_snapshot_step": snapshot["_snapshot_step"] - excess}


def _was_a_peek(batches: Any, resume: _Resume) -> bool:
    is_open = batches is not None and not batches._finished
    return is_open and batches._num_yielded - resume.began_at <= resume.peek


def _start_whole_pass(upstream: Upstream, loader: Any) -> Any:
    streams = streams_in(loader.dataset)
    for stream in streams:
        stream._starting_state_dict = None
    if not (streams and loader.persistent_workers):
        return upstream(loader)
    loader._iterator = None  # These workers hold copies of the stream, with the loaded state.
    with keeping_torch_generator():
        return upstream(loader)


def discard(batches: Iterator[Any], count: int) -> None:
    next(itertools.islice(batches, count, count), None)
