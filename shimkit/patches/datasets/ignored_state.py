from typing import Any

from shimkit._streams.pipeline import MODULE, since_oldest
from shimkit.patching import Patch, Seen, Upstream, warn_once

PATCH = Patch(
    "datasets-ignored-state",
    topic="resume",
    symptom="A state saved in a later epoch is dropped in silence, and the stream starts over.",
    cause="A state counts only in the epoch that it was saved in, which loading does not set.",
    cure="Warns, and says what to call.",
    window=since_oldest(fault_since="3.4.0"),
    warns_only=True,
    upstream="https://github.com/pytorch/torchtitan/issues/1357",
)


@PATCH.wraps(MODULE, "IterableDataset._prepare_ex_iterable_for_iteration")
def warn_of_dropped_state(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    state = self._starting_state_dict
    # A state from an earlier epoch is no fault: the job has moved on from it.
    if state and state["epoch"] > self.epoch:
        warn_once(
            f"The loaded state is from epoch {state['epoch']}, but the dataset is in epoch "
            f"{self.epoch}: datasets ignores the state and starts over. Call "
            f"set_epoch({state['epoch']}) before iterating, or set "
            "SHIMKIT_ENABLE=exact-resume (or just datasets-resume-epoch)."
        )
    return upstream(self, *args, **kwargs)


@PATCH.reproducer
def forget_set_epoch() -> Seen:
    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.streams import ROWS, resume_in_later_epoch, shimkit_warnings

    with shimkit_warnings() as warned:
        before, after = resume_in_later_epoch()
    if len(before + after) == ROWS:
        return Seen(False, "resumes where it stopped")
    text = f"starts over, {'with a warning' if warned else 'in silence'}"
    return judge(len(warned), healthy=1, faulty=not warned and len(after) == ROWS, text=text)
