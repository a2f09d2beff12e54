import copy
import inspect
import weakref
from typing import Any

from shimkit._patch import Patch, Seen, Upstream
from shimkit.patches.datasets._pipeline import MODULE, State, fresh_state, since_oldest
from shimkit.patches.datasets._resuming import resume, source

PATCH = Patch(
    "datasets-pending-state",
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
def report_loaded_state(upstream: Upstream, self: Any, state_dict: State) -> Any:
    # A copy, because releases before 5.0 go on to write into the dicts that they are given.
    result = upstream(self, copy.deepcopy(state_dict))
    if state_dict:
        self._state_dict = copy.deepcopy(state_dict)  # Upstream replaces it as a pass starts.
    return result


@PATCH.wraps(MODULE, "IterableDataset.__iter__")
@PATCH.wraps(MODULE, "IterableDataset.iter")
def note_pass(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    rows = upstream(self, *args, **kwargs)
    if inspect.isgenerator(rows):
        _newest_pass[id(self)] = rows
    return rows


@PATCH.wraps(MODULE, "IterableDataset.state_dict")
def report_start_of_pass(upstream: Upstream, self: Any) -> Any:
    rows = _newest_pass.get(id(self))
    if rows is None or inspect.getgeneratorstate(rows) != inspect.GEN_CREATED:
        return upstream(self)
    loaded = self._starting_state_dict
    return copy.deepcopy(loaded) if loaded and loaded["epoch"] >= self.epoch else fresh_state(self)


@PATCH.reproducer
def save_right_after_resuming() -> Seen:
    return resume(source, cuts=[5, 0])
