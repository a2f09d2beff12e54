import itertools
from typing import Any

from shimkit._streams.epochs import advance_epoch
from shimkit._streams.pipeline import MODULE, State, at_start, fresh_state, since_oldest
from shimkit._streams.steps import PREPARE
from shimkit.patching import Patch, Seen, Upstream, warn_once

PATCH = Patch(
    "datasets-resume-epoch",
    topic="resume",
    symptom="Resuming in a later epoch starts over unless set_epoch() is called too.",
    cause="Upstream leaves the epoch to the caller.",
    cure="Takes the epoch from the state, unless the dataset is in a later one already. Warns "
    "if set_epoch() then goes back to an earlier one.",
    window=since_oldest(fault_since="3.4.0"),
    upstream="https://github.com/pytorch/torchtitan/issues/1357",
)


@PATCH.wraps(MODULE, "IterableDataset.load_state_dict")
def take_epoch(upstream: Upstream, self: Any, state_dict: State) -> Any:
    if state_dict:
        advance_epoch(self, state_dict["epoch"])
    return upstream(self, state_dict)


@PATCH.wraps(MODULE, "IterableDataset.state_dict")
def save_epoch_before_first_pass(upstream: Upstream, self: Any) -> Any:
    state = upstream(self)
    return fresh_state(self) if state["epoch"] < self.epoch and at_start(state) else state


# The other patch hides the loaded state for a while.
@PATCH.wraps(MODULE, PREPARE, outside=("datasets-worker-resume",))
def warn_of_going_back(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    state = self._starting_state_dict
    if state and state["epoch"] > self.epoch:
        warn_once(
            f"{PATCH.id} set the epoch of the loaded state, {state['epoch']}, but "
            f"set_epoch({self.epoch}) was called after that: datasets ignores the state and starts "
            f"over. Begin the loop over the epochs at {state['epoch']}."
        )
    return upstream(self, *args, **kwargs)


@PATCH.reproducer
def forget_set_epoch() -> Seen:
    from shimkit._rigs.streams import ROWS, compare, numbers, source

    stream, resumed = source(), source()
    stream.set_epoch(1)
    before = numbers(itertools.islice(stream, 5))
    resumed.load_state_dict(stream.state_dict())
    return compare(before, numbers(resumed), list(range(ROWS)))
