"""A position in a loader holds only for the ranks, workers and batch size that saved it.

With this patch on, the trainer and Fabric hand a checkpoint of another layout to
`_loaders/resharing.py`, which shares the rest of its epoch out anew. This file sets the trainer's
counters to match, so that the epoch ends with its data.
"""

import math
from typing import Any

from shimkit._loaders.formats import read_entry
from shimkit._loaders.position import KEY, Entry, Layout, layout_for, layout_in, positions_in
from shimkit._loaders.resharing import batches_left
from shimkit._loaders.tracker import track
from shimkit._streams.side_table import SideTable
from shimkit.patches.lightning._adapter import (
    STOPPED,
    WAY_ROUND,
    can_have_a_position,
    place_of,
    training_loaders,
)
from shimkit.patches.lightning._packages import TRAINER, wraps_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-resume-layout",
    topic="resume",
    symptom="A job that is resumed with other ranks, workers or batch size repeats some rows of "
    "the epoch and never reads others, or crashes.",
    cause="A count of batches, or a loader's state, means other rows on another layout.",
    cure="Shares the untrained rows of that epoch out among the new ranks, or refuses. With a "
    "plain loader over a stream, the ranks agree on that as they start, where all meet anyway.",
    window=Window("2.2.0"),
    requires=("lightning-resume-position", "lightning-resume-epoch"),
    needs=("datasets", "torch", "torchdata"),
)

_loaded: SideTable[list[Entry]] = SideTable(list)  # By the fit loop: that of its first loader.
_first_steps: SideTable[list[int]] = SideTable(list)  # By the fit loop.
# The rows of a step as the job began. A callback may have changed them since, as it will again.
_FIRST_STEP = f"{PATCH.id}/first step"


def _first_entry(saved: dict[str, Any]) -> list[Entry]:
    states = [each for each in saved.get("combined_loader", []) if isinstance(each, dict)]
    entries = [*saved.get(KEY, {}).values(), *(each[KEY] for each in states if KEY in each)]
    return [read_entry(each, WAY_ROUND) for each in entries[:1]]


def _batch_index(fit_loop: Any, entry: Entry, done: int) -> int:
    """Return the batches of the present layout that stand for `done` of the saved one."""
    loaders = training_loaders(fit_loop)
    then, now = layout_in(entry), place_of(fit_loop.trainer, loaders[0]).layout
    left = batches_left(loaders[0], entry) if len(loaders) == 1 else None
    index = done * _rows(then) // _rows(now) if left is None else len(loaders[0]) - left
    return max(index, 0)


def _rows(layout: Layout) -> int:
    return layout.ranks * layout.batch_size


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.on_load_checkpoint")
def note_the_layout(upstream: Upstream, self: Any, state_dict: Any) -> Any:
    _loaded[self][:] = _first_entry(state_dict)
    return upstream(self, state_dict)


@wraps_in(
    TRAINER,
    PATCH,
    "loops.fit_loop",
    "_FitLoop._load_combined_loader_states",
    outside=("lightning-resume-epoch",),
)
def count_in_the_new_batches(upstream: Upstream, self: Any) -> Any:
    result, loaders = upstream(self), training_loaders(self)
    if loaders and can_have_a_position(loaders[0]):
        layout = place_of(self.trainer, loaders[0]).layout
        _first_steps[self][:] = _first_steps[self] or [_rows(layout) * layout.accumulation]
        track(loaders[0]).extras[_FIRST_STEP] = _first_steps[self][0]
    if not (loaders and _loaded[self]):
        return result
    entry, batches = _loaded[self].pop(), self.epoch_loop.batch_progress
    if _has_other_steps(self, entry):
        track(loaders[0]).extras[PATCH.id] = True
    is_shared_out = any((saved := track(x).loaded) and saved.origin for x in loaders)
    if is_shared_out and not batches.is_last_batch:
        index, counts = _batch_index(self, entry, batches.current.completed), batches.current
        counts.ready = counts.started = counts.processed = counts.completed = index
    return result


def _has_other_steps(fit_loop: Any, entry: Entry) -> bool:
    """Say whether any step so far was of another size than the next will be."""
    loader = training_loaders(fit_loop)[0]
    if not can_have_a_position(loader):  # A job's next stage may bring any iterable.
        return False
    place = place_of(fit_loop.trainer, loader)
    then, now, extras = layout_for(entry, place), place.layout, positions_in(entry)[0].extras
    steps = (_rows(then) * then.accumulation, extras.get(_FIRST_STEP))
    return _rows(now) * now.accumulation not in steps or PATCH.id in extras


@wraps_in(TRAINER, PATCH, "trainer.trainer", "Trainer.estimated_stepping_batches")
def add_the_steps_that_remain(upstream: Upstream, self: Any) -> Any:
    """It is read in `configure_optimizers`, before the loops have loaded the checkpoint."""
    estimate, checkpoint = upstream(self), self._checkpoint_connector._loaded_checkpoint
    saved = checkpoint.get("loops", {}).get("fit_loop", {})
    entries, length = _first_entry(saved.get("state_dict", {})), self.num_training_batches
    is_counted = entries and training_loaders(self.fit_loop) and math.isfinite(length)
    if not (is_counted and self.max_epochs > 0 and _has_other_steps(self.fit_loop, entries[0])):
        return estimate
    epochs, batches = saved["epoch_progress"]["current"], saved["epoch_loop.batch_progress"]
    index = _batch_index(self.fit_loop, entries[0], batches["current"]["processed"])
    is_counted_as_done = epochs["processed"] == epochs["started"]
    has_ended = batches["is_last_batch"] or (
        is_counted_as_done and STOPPED not in saved["state_dict"]
    )
    accumulation = self.accumulate_grad_batches
    whole = math.ceil(length / accumulation)
    left = 0 if has_ended else max(whole - index // accumulation, 0)
    total = checkpoint["global_step"] + left + max(self.max_epochs - epochs["started"], 0) * whole
    return total if self.max_steps == -1 else min(total, self.max_steps)


@PATCH.reproducer
def resume_with_a_larger_batch() -> Seen:
    from shimkit._rigs.lightning_job import epoch_with_another_batch_size

    rows = epoch_with_another_batch_size()
    return Seen(sorted(rows) != list(range(24)), f"the epoch holds {len(set(rows))} of 24 rows")
