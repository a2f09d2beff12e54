import copy
import inspect
import os
import sys
import weakref
from contextvars import ContextVar
from typing import Any

from shimkit._streams.checkpoint import take_marks_out
from shimkit._streams.pipeline import (
    MODULE,
    State,
    at_start,
    fresh_state,
    since_oldest,
    source_states,
    worker_info,
)
from shimkit._streams.readers import streams_in
from shimkit._streams.side_table import SideTable
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-pending-state",
    topic="resume",
    symptom="A save soon after a resume restarts the stream, or each worker that has not yet "
    "delivered a batch.",
    cause="Until a pass has read its first row, state_dict() reports the pass before, or zero.",
    cure="Reports the position at which the coming pass will start.",
    window=since_oldest(fault_since="3.4.0"),
)

_is_loader_starting: ContextVar[bool] = ContextVar("shimkit_is_loader_starting", default=False)


class _Passes:
    """What has happened to one dataset. Kept beside it, so its pickle and hash do not change."""

    def __init__(self) -> None:
        # Weak, as a dropped iterator is no pass.
        self.iterators: list[weakref.ref[Any]] = []
        self.has_pass_started_since_newest = False
        self.is_newest_a_loaders = False
        self.is_awaited = False  # By a loader that has begun a pass of its own.
        self.is_starting = False
        self.started_in_process = 0
        self.position_at_load: tuple[State, str] | None = None


_passes = SideTable(_Passes)


@PATCH.wraps(MODULE, "IterableDataset.load_state_dict", outside=("datasets-resume-epoch",))
def note_load(upstream: Upstream, self: Any, state_dict: State) -> Any:
    _passes[self].position_at_load = _position(self) if state_dict else None
    # A copy, because releases before 5.0 go on to write into the dicts that they are given.
    return upstream(self, copy.deepcopy(state_dict))


@PATCH.wraps(MODULE, "IterableDataset.__iter__", outside=("datasets-resume-once",))
@PATCH.wraps(MODULE, "IterableDataset.iter", outside=("datasets-resume-once",))
def note_iterator(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    rows, passes = upstream(self, *args, **kwargs), _passes[self]
    if inspect.isgenerator(rows):
        passes.iterators = [*(each for each in passes.iterators if each()), weakref.ref(rows)]
        passes.has_pass_started_since_newest = False
        passes.is_newest_a_loaders = _is_loader_starting.get()
    return rows


@PATCH.wraps("torch.utils.data._utils.fetch", "_IterableDatasetFetcher.__init__")
def note_loader(upstream: Upstream, self: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    # A wrapper may ask for its iterator only later. Of several streams, some may stay as they are.
    if len(streams := streams_in(dataset)) == 1:
        _passes[streams[0]].is_awaited = True
    token = _is_loader_starting.set(True)
    try:
        return upstream(self, dataset, *args, **kwargs)
    finally:
        _is_loader_starting.reset(token)


@PATCH.wraps(MODULE, "IterableDataset._prepare_ex_iterable_for_iteration")
def note_start_of_pass(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    if "_state_dict" not in vars(self):  # The dataset is being built.
        return upstream(self, *args, **kwargs)
    passes = _passes[self]
    # Upstream reports the new state dict before it has filled it, and a signal may come between.
    passes.is_starting = True
    pipeline = upstream(self, *args, **kwargs)
    passes.has_pass_started_since_newest, passes.started_in_process = True, os.getpid()
    passes.is_starting = passes.is_awaited = False
    return pipeline


@PATCH.wraps(MODULE, "IterableDataset._iter_pytorch")
def keep_workers_own_seed(upstream: Upstream, self: Any) -> Any:
    """A worker saved before its first row holds the random state of the whole stream."""
    state = self._starting_state_dict
    seeds_differ = hasattr(sys.modules[MODULE], "shift_ex_examples_rngs")
    if (
        seeds_differ
        and state
        and state["epoch"] == self.epoch
        and at_start(state["examples_iterable"])
    ):
        self._starting_state_dict = None
    return upstream(self)


@PATCH.wraps(MODULE, "IterableDataset.state_dict", outside=("datasets-resume-epoch",))
def report_start_of_pass(upstream: Upstream, self: Any) -> Any:
    loaded, passes = self._starting_state_dict, _passes[self]
    applies = loaded and loaded["epoch"] >= self.epoch
    if (applies and passes.is_starting) or _is_before_a_pass(self, passes):
        return copy.deepcopy(loaded) if applies else fresh_state(self)
    if loaded and _has_not_moved_since_load(self, passes):
        return copy.deepcopy(loaded)
    return upstream(self)


def _is_before_a_pass(dataset: Any, passes: _Passes) -> bool:
    """Say whether the next row will surely come from a pass that has not started."""
    states = [inspect.getgeneratorstate(it) if (it := ref()) else None for ref in passes.iterators]
    is_unread = states[-1:] == [inspect.GEN_CREATED] and not passes.has_pass_started_since_newest
    is_under_way = inspect.GEN_RUNNING in states or inspect.GEN_SUSPENDED in states
    if worker_info() and passes.started_in_process != os.getpid():
        # The position is the parent's. A wrapper may go on with the parent's pass.
        return not is_under_way or (is_unread and passes.is_newest_a_loaders)
    if is_under_way or not is_unread:
        return passes.is_awaited and not is_under_way
    # After a pass that was left in the middle, a spare iterator does not mean starting over.
    last = dataset._state_dict
    offsets = [source["shard_example_idx"] for source in source_states(last)]
    is_last_pass_over = last["epoch"] != dataset.epoch or (bool(offsets) and not any(offsets))
    return passes.is_newest_a_loaders or is_last_pass_over


def _has_not_moved_since_load(dataset: Any, passes: _Passes) -> bool:
    if passes.position_at_load is None:  # A copy of the dataset that was given the state.
        return at_start(dataset._state_dict)
    state, text = passes.position_at_load
    return state is dataset._state_dict and text == _position(dataset)[1]


def _position(dataset: Any) -> tuple[State, str]:
    """A new pass replaces the dict, and a running one changes what is in it."""
    return dataset._state_dict, repr(take_marks_out(dataset._state_dict))


@PATCH.reproducer
def save_right_after_resuming() -> Seen:
    from shimkit._rigs.streams import resume, source

    return resume(source, cuts=[5, 0])
