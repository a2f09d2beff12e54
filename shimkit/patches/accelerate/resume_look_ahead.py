"""A prepared loader reads one step ahead, and has to save its position from before that."""

from typing import Any

from shimkit._loaders.prepared import MODULE
from shimkit._loaders.torchdata_state import FINISHED
from shimkit.patches.accelerate._adapter import has_state
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "accelerate-resume-look-ahead",
    topic="resume",
    symptom="On several ranks, a stateful loader resumes some batches away from where it stopped.",
    cause="The dispatcher takes its snapshot in the middle of reading ahead. A correction then "
    "changes the counters, but not the stream's position; older releases apply it to any loader.",
    cure="Takes the snapshot before reading ahead, and leaves the counters alone.",
    window=Window("1.0.0", fault_is_older=True),
    needs=("datasets", "torch", "torchdata"),
)

_reading_ahead: set[int] = set()  # By the id of the loader.


@PATCH.wraps(MODULE, "DataLoaderDispatcher._fetch_batches")
def snapshot_first(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not has_state(self):
        return upstream(self, *args, **kwargs)
    if self.state.process_index == 0:
        self._update_state_dict()
    elif self.dl_state_dict.get(FINISHED):  # Left from the epoch before: this rank never reads.
        self.dl_state_dict = self.dl_state_dict | {FINISHED: False}
    _reading_ahead.add(id(self))
    try:
        return upstream(self, *args, **kwargs)
    finally:
        _reading_ahead.discard(id(self))


@PATCH.wraps(MODULE, "DataLoaderAdapter._update_state_dict")
def keep_that_snapshot(upstream: Upstream, self: Any) -> None:
    if id(self) not in _reading_ahead:
        upstream(self)


@PATCH.wraps(MODULE, "DataLoaderAdapter.adjust_state_dict_for_prefetch")
def leave_counters_alone(upstream: Upstream, self: Any) -> None:
    if not has_state(self):
        upstream(self)


@PATCH.reproducer
def resume_a_dispatcher() -> Seen:
    from shimkit._rigs.accelerate_job import rows_after_resume
    from shimkit._rigs.reproducing import judge

    rows = rows_after_resume(saved_at=3, ranks=2, dispatch=True)[0][:2]
    text = f"2 ranks, batch size 2, resumed at step 3: rank 0 gets rows {rows}"
    return judge(rows, healthy=[12, 13], faulty=rows == [14, 15], text=text)
