import copy
import inspect
import os
import weakref
from typing import Any

from shimkit._streams.pipeline import (
    MODULE,
    State,
    fresh_state,
    is_in_a_worker,
    since_oldest,
)
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-pending-state",
    topic="resume",
    symptom="A save soon after a resume restarts the stream, or each worker that has not yet "
    "delivered a batch.",
    cause="Until a pass has read its first row, state_dict() reports the pass before, or zero.",
    cure="Reports the position at which the coming pass will start.",
    window=since_oldest(),
)

# By the dataset's id, as it has to pickle. Weak, as a dropped iterator is no pass; and while an
# unstarted one lives, so does its dataset.
_newest_pass: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


@PATCH.wraps(MODULE, "IterableDataset.load_state_dict")
def note_load(upstream: Upstream, self: Any, state_dict: State) -> Any:
    self._shimkit_at_load = _position(self) if state_dict else None
    # A copy, because releases before 5.0 go on to write into the dicts that they are given.
    return upstream(self, copy.deepcopy(state_dict))


@PATCH.wraps(MODULE, "IterableDataset.__iter__")
@PATCH.wraps(MODULE, "IterableDataset.iter")
def note_pass(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    rows = upstream(self, *args, **kwargs)
    self._shimkit_at_iter, self._shimkit_reader = _position(self), os.getpid()
    if inspect.isgenerator(rows):
        _newest_pass[id(self)] = rows
    return rows


@PATCH.wraps(MODULE, "IterableDataset.state_dict")
def report_start_of_pass(upstream: Upstream, self: Any) -> Any:
    loaded, rows = self._starting_state_dict, _newest_pass.get(id(self))
    is_unread = rows is not None and inspect.getgeneratorstate(rows) == inspect.GEN_CREATED
    # A new worker has inherited the position of whatever its parent last read.
    is_new_worker = is_in_a_worker() and vars(self).get("_shimkit_reader") != os.getpid()
    if is_new_worker or (is_unread and _has_not_moved(self, "_shimkit_at_iter")):
        applies = loaded and loaded["epoch"] >= self.epoch
        return copy.deepcopy(loaded) if applies else fresh_state(self)
    if loaded and _has_not_moved(self, "_shimkit_at_load"):
        return copy.deepcopy(loaded)
    return upstream(self)


def _position(dataset: Any) -> tuple[State, str]:
    """A new pass replaces the dict, and a running one changes what is in it."""
    return dataset._state_dict, repr(copy.deepcopy(dataset._state_dict))


def _has_not_moved(dataset: Any, since: str) -> bool:
    state, text = vars(dataset).get(since) or (None, "")
    return state is dataset._state_dict and text == _position(dataset)[1]


@PATCH.reproducer
def save_right_after_resuming() -> Seen:
    from shimkit._rigs.streams import resume, source

    return resume(source, cuts=[5, 0])
