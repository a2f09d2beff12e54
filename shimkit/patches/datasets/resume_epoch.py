from typing import Any

from shimkit._streams.epochs import advance_epoch
from shimkit._streams.pipeline import MODULE, State, at_start, fresh_state, since_oldest
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-resume-epoch",
    topic="resume",
    symptom="Resuming in a later epoch starts over unless set_epoch() is called too.",
    cause="Upstream leaves the epoch to the caller.",
    cure="Takes the epoch from the state, unless the dataset is in a later one already.",
    window=since_oldest(fault_since="3.4.0"),
    upstream="https://github.com/pytorch/torchtitan/issues/1357",
    opt_in=True,
    group="exact-resume",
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


@PATCH.reproducer
def forget_set_epoch() -> Seen:
    from shimkit._rigs.streams import ROWS, compare, resume_in_later_epoch, shimkit_warnings

    with shimkit_warnings():
        return compare(*resume_in_later_epoch(), list(range(ROWS)))
