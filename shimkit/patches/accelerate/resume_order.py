"""`skip_first_batches` counts batches in a new pass, which need not have the saved pass's order.

Here `save_state` also notes what each plain loader's order was drawn from (`_loaders/order.py`).
After `load_state`, the loader that `skip_first_batches` makes draws that order again. A job that
skips nothing gets a new order, as it does without the patch.
"""

import itertools
import os
import weakref
from typing import Any

from shimkit._loaders.choosing import choose_position, open_report
from shimkit._loaders.files import write_beside
from shimkit._loaders.formats import read_entry
from shimkit._loaders.position import KEY, Entry, Position, positions_in
from shimkit._loaders.prepared import (
    MODULE,
    base_of,
    batches_per_step,
    is_dispatched,
    place_of,
    repeat_the_saved_order,
)
from shimkit._loaders.protocols import batch_size_of, is_plain, reads_a_stream
from shimkit._loaders.resharing import PendingRest
from shimkit._loaders.sources import Source
from shimkit._loaders.tracker import follow_passes, share_tracker, track
from shimkit._state.random_state import torch_state_checksum
from shimkit._streams.side_table import SideTable
from shimkit.patches.accelerate import _adapter
from shimkit.patches.accelerate._adapter import CHECKPOINTING, RankFiles, rank_file
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "accelerate-resume-order",
    topic="resume",
    symptom="After load_state, skip_first_batches on a shuffled loader repeats some rows of the "
    "epoch, and never reads others.",
    cause="The epoch's order is drawn anew, from generators that have moved on or started over.",
    cure="Saves what the order was drawn from, and draws it again for the rest of that epoch.",
    window=Window("1.0.0", fault_is_older=True),
    upstream="https://github.com/huggingface/accelerate/issues/2823",
    needs=("torch",),
)


# By the tracker: the loader that is being read, which may be what `skip_first_batches` has made.
_reading: SideTable[list[weakref.ref[Any]]] = SideTable(list)


def _is_ours(loader: Any) -> bool:
    return hasattr(loader, "iteration") and is_plain(base_of(loader))


@PATCH.wraps(MODULE, "DataLoaderShard.__iter__")
@PATCH.wraps(MODULE, "DataLoaderDispatcher.__iter__")
def note_the_epoch(upstream: Upstream, self: Any) -> Any:
    if _is_ours(self):
        tracker = track(base_of(self))
        tracker.epoch, _reading[tracker][:] = int(self.iteration), [weakref.ref(self)]
    return upstream(self)


@PATCH.wraps(CHECKPOINTING, "save_accelerator_state", outside=("accelerate-resume-ranks",))
def save_orders(
    upstream: Upstream,
    output_dir: Any,
    model_states: Any,
    optimizers: Any,
    schedulers: Any,
    dataloaders: list[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    import torch

    for index, loader in enumerate(dataloaders):
        if _is_ours(loader):
            entry = _adapter.entry_for(loader, position := _position(loader), output_dir, index)
            # Ties our file to upstream's of the same rank, which holds this state.
            saved = {KEY: entry, "random_state": torch_state_checksum(torch.get_rng_state())}
            write_beside(rank_file(output_dir, index, position.process), saved, PATCH.id)
    return upstream(output_dir, model_states, optimizers, schedulers, dataloaders, *args, **kwargs)


def _position(loader: Any) -> Position:
    base, place = base_of(loader), place_of(loader)
    this, active = track(base).current, next((each() for each in _reading[track(base)]), None)
    if not this or active is None or active.end_of_dataloader:
        return track(base).position(base, place)
    ahead = (this.fetched - 1) % batches_per_step(loader) + 1  # It has read the next step's.
    return track(base).position_before(base, place, None, this.iterator(), ahead=ahead)


@PATCH.wraps(CHECKPOINTING, "load_accelerator_state")
def load_orders(
    upstream: Upstream,
    input_dir: Any,
    models: Any,
    optimizers: Any,
    schedulers: Any,
    dataloaders: list[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    result = upstream(input_dir, models, optimizers, schedulers, dataloaders, *args, **kwargs)
    for index, loader in enumerate(dataloaders):
        if not _is_ours(loader):
            continue
        base = base_of(loader)
        entry = _saved_entry(loader, RankFiles(input_dir, index, args, kwargs, PATCH.id))
        if entry and positions_in(entry)[0].has_ended:
            last = track(base).current
            if last and last.has_ended and loader.iteration > (positions_in(entry)[0].epoch or 0):
                continue  # The job goes back to earlier weights, and on with its data.
            if _was_reading_a_later_loader(input_dir, len(dataloaders), args, kwargs):
                entry = None
        open_report(base, place_of(loader), entry, None, is_first=not index)
        if entry and _adapter.is_for_another_layout(loader, entry):
            position = positions_in(entry)[0]
            source: Source | None = PendingRest(base, entry, _adapter.LAYOUT)
        elif entry and (chosen := choose_position(base, place_of(loader), entry, None, PATCH.id)):
            position, source = chosen, Source(base, chosen, PATCH.id)
        else:
            position, source = Position(), None
            track(base).report.say(PATCH.id, "so any skip is up to the job")
        track(base).resume(source, peek=2)
        if position.has_ended and position.epoch is not None:
            loader.iteration = max(loader.iteration, position.epoch + 1)
    return result


def _was_reading_a_later_loader(folder: Any, loaders: int, args: Any, kwargs: Any) -> bool:
    """A job that prepares a loader for each epoch now has that epoch's in the first one's place."""
    for index in itertools.count(loaders):
        files = RankFiles(folder, index, args, kwargs, PATCH.id)
        if not (files.ranks and (saved := files.of(files.ranks[0]))):
            break
        position = positions_in(read_entry(saved[KEY], _adapter.WAY_ROUND))[0]
        if position.rows and not position.has_ended:
            return True
    return False


def _saved_entry(loader: Any, files: RankFiles) -> Entry | None:
    first = next(iter(files.ranks), 0)
    saved = files.of(first)
    if not (saved and "random_state" in saved):
        return None
    upstreams = files.read(os.path.join(files.folder, f"random_states_{first}.pkl"))
    if upstreams and torch_state_checksum(upstreams["torch_manual_seed"]) != saved["random_state"]:
        return None  # Another save has been here since.
    return _adapter.with_own_files(read_entry(saved[KEY], _adapter.WAY_ROUND), loader, files)


@PATCH.wraps(MODULE, "skip_first_batches", outside=("accelerate-skip-epoch",))
def skip_in_the_saved_order(upstream: Upstream, dataloader: Any, num_batches: int = 0) -> Any:
    rest = upstream(dataloader, num_batches)
    if not (is_plain(base_of(dataloader)) and is_plain(base_of(rest))):
        return rest
    share_tracker(base_of(dataloader), base_of(rest))
    tracker = track(base_of(rest))
    position = tracker.loaded or Position()
    if num_batches > 0:
        if is_dispatched(rest) and not reads_a_stream(rest):
            _skip_for_all_ranks(rest, position)
        repeat_the_saved_order(rest, int(num_batches), position, PATCH.id)
    is_in_epoch_0 = getattr(dataloader, "iteration", None) == 0
    is_resumed = num_batches > 0 or position.origin
    if is_resumed and is_in_epoch_0 and position.epoch is not None and not position.has_ended:
        # The job has not called set_epoch, and so counts on the loader to know the epoch.
        rest.iteration, dataloader.iteration = position.epoch, position.epoch + 1
    return rest


def _skip_for_all_ranks(rest: Any, saved: Position) -> None:
    """Upstream skips one rank's batches of a dispatched table. Some jobs make up for that."""
    skipper = rest.batch_sampler
    if skipper.skip_batches * batches_per_step(rest) * batch_size_of(rest) == saved.rows:
        skipper.skip_batches *= batches_per_step(rest)


follow_passes(PATCH)


@PATCH.reproducer
def resume_a_shuffled_table() -> Seen:
    from shimkit._rigs.accelerate_job import epoch_around_a_skip

    rows = epoch_around_a_skip()
    return Seen(len(set(rows)) < len(rows), f"the epoch holds {len(set(rows))} of {len(rows)} rows")
