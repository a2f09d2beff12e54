"""`skip_first_batches` counts batches in a new pass, which need not have the saved pass's order.

Here `save_state` also notes what each plain loader's order was drawn from (`_loaders/order.py`).
After `load_state`, the loader that `skip_first_batches` makes draws that order again. A job that
skips nothing gets a new order, as it does without the patch.
"""

import functools
import os
import zlib
from typing import Any

from shimkit._loaders.choosing import choose_position
from shimkit._loaders.files import write_beside
from shimkit._loaders.formats import read_entry
from shimkit._loaders.position import KEY, Position
from shimkit._loaders.prepared import MODULE, base_of, place_of, repeat_the_saved_order
from shimkit._loaders.protocols import is_plain
from shimkit._loaders.sources import Source
from shimkit._loaders.tracker import follow_passes, share_tracker, track
from shimkit.patches.accelerate import _adapter
from shimkit.patches.accelerate._adapter import CHECKPOINTING, rank_file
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


def _is_ours(loader: Any) -> bool:
    return hasattr(loader, "iteration") and is_plain(base_of(loader))


def _checksum(random_state: Any) -> int:
    """Ties our file to upstream's of the same rank, which holds this state."""
    return zlib.crc32(bytes(random_state.tolist()))


@PATCH.wraps(MODULE, "DataLoaderShard.__iter__")
@PATCH.wraps(MODULE, "DataLoaderDispatcher.__iter__")
def note_the_epoch(upstream: Upstream, self: Any) -> Any:
    if _is_ours(self):
        track(base_of(self)).epoch = int(self.iteration)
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
            place, base = place_of(loader), base_of(loader)
            entry = _adapter.entry_for(loader, track(base).position(base, place), output_dir, index)
            saved = {KEY: entry, "random_state": _checksum(torch.get_rng_state())}
            write_beside(rank_file(output_dir, index, place.process), saved, PATCH.id)
    return upstream(output_dir, model_states, optimizers, schedulers, dataloaders, *args, **kwargs)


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
    read = _adapter.reader_for(args, kwargs, PATCH.id)
    for index, loader in enumerate(dataloaders):
        if _is_ours(loader):
            base, position = base_of(loader), _saved_position(loader, input_dir, index, read)
            track(base).resume(position and Source(base, position, PATCH.id), peek=2)
            if position and position.has_ended and position.epoch is not None:
                loader.iteration = max(loader.iteration, position.epoch + 1)
    return result


def _saved_position(loader: Any, folder: Any, index: int, read: Any) -> Position | None:
    path_of = functools.partial(rank_file, folder, index)
    first = next(iter(_adapter.ranks_with_files(folder, index)), 0)
    saved = read(path_of(first))
    if not (saved and "random_state" in saved):
        return None
    upstreams = read(os.path.join(folder, f"random_states_{first}.pkl"))
    if upstreams and _checksum(upstreams["torch_manual_seed"]) != saved["random_state"]:
        return None  # Another save has been here since.
    main = read_entry(saved[KEY], _adapter.WAY_ROUND)
    entry = _adapter.with_own_files(main, loader, lambda process: read(path_of(process)))
    return choose_position(base_of(loader), place_of(loader), entry, None, PATCH.id)


@PATCH.wraps(MODULE, "skip_first_batches", outside=("accelerate-skip-epoch",))
def skip_in_the_saved_order(upstream: Upstream, dataloader: Any, num_batches: int = 0) -> Any:
    rest = upstream(dataloader, num_batches)
    if not (is_plain(base_of(dataloader)) and is_plain(base_of(rest))):
        return rest
    share_tracker(base_of(dataloader), base_of(rest))
    if num_batches > 0:
        position = track(base_of(rest)).loaded or Position()
        repeat_the_saved_order(rest, int(num_batches), position, PATCH.id)
        is_in_epoch_0 = getattr(dataloader, "iteration", None) == 0
        if is_in_epoch_0 and position.epoch is not None and not position.has_ended:
            # The job has not called set_epoch, and so counts on the loader to know the epoch.
            rest.iteration, dataloader.iteration = position.epoch, position.epoch + 1
    return rest


follow_passes(PATCH)


@PATCH.reproducer
def resume_a_shuffled_table() -> Seen:
    from shimkit._rigs.accelerate_job import epoch_around_a_skip

    rows = epoch_around_a_skip()
    return Seen(len(set(rows)) < len(rows), f"the epoch holds {len(set(rows))} of {len(rows)} rows")
