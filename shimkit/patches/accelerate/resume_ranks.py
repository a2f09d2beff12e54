"""`save_state` has all ranks write their stateful loaders' states to the same file.

Here only the first rank of a folder writes that file, and each rank writes one of its own. It also
holds the loader's epoch, and the rows from which the dispatcher pads the epoch's last batch.
"""

import os
import types
from collections.abc import Iterator
from typing import Any

from shimkit._loaders.choosing import choose_position, open_report
from shimkit._loaders.files import write_beside
from shimkit._loaders.formats import read_entry
from shimkit._loaders.position import KEY, without_entry
from shimkit._loaders.prepared import MODULE, base_of, batches_in_a_peek, place_of
from shimkit._loaders.resharing import reshare_on_load
from shimkit._loaders.sources import StateSource
from shimkit._loaders.torchdata_state import is_loader_state
from shimkit._loaders.tracker import track
from shimkit.patches.accelerate import _adapter
from shimkit.patches.accelerate._adapter import (
    CHECKPOINTING,
    LAYOUT,
    RankFiles,
    has_state,
    rank_file,
)
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "accelerate-resume-ranks",
    topic="resume",
    symptom="After load_state, every rank goes on from the position of whichever rank saved last, "
    "and a dispatched epoch's last batch is padded with other rows.",
    cause="All ranks race to write one dl_state_dict.bin, and the padding is not saved.",
    cure="Gives each rank its own file.",
    window=Window("1.0.0", fault_is_older=True),
    requires=("torchdata-resumed-pass",),
    needs=("datasets", "torch", "torchdata"),
)

_files_to_load: dict[int, RankFiles] = {}  # By the id of the loader, during a load.


@PATCH.wraps(CHECKPOINTING, "save_accelerator_state")
def save_each_rank(
    upstream: Upstream,
    output_dir: Any,
    model_states: Any,
    optimizers: Any,
    schedulers: Any,
    dataloaders: list[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    loaders = [_saved(each, output_dir, index) for index, each in enumerate(dataloaders)]
    return upstream(output_dir, model_states, optimizers, schedulers, loaders, *args, **kwargs)


def _saved(loader: Any, folder: Any, index: int) -> Any:
    """Write this rank's file. Return what upstream is to save in place of `loader`."""
    from accelerate import PartialState

    if not (has_state(loader) and is_loader_state(state := loader.state_dict())):
        return loader
    place, base = place_of(loader), base_of(loader)
    if padding := track(base).extras.get(PATCH.id):  # Each is a view of a whole batch.
        track(base).extras[PATCH.id] = [tensor.cpu().clone() for tensor in padding]
    position = track(base).position(base, place, state)
    state = state | {KEY: _adapter.entry_for(loader, position, folder, index)}
    if PartialState().num_processes > 1:
        write_beside(rank_file(folder, index, place.process), state, PATCH.id)
    if place.process and _adapter.ranks_with_files(folder, index)[:1] == [place.process]:
        # The folder may be this rank's or this node's own. If not, rank 0 may be writing just now.
        name = f"dl_state_dict_{index}.bin" if index else "dl_state_dict.bin"
        write_beside(os.path.join(folder, name), state, PATCH.id, is_contested=True)
    return types.SimpleNamespace(
        dataset=None, use_stateful_dataloader=not place.process, state_dict=lambda: state
    )


@PATCH.wraps(CHECKPOINTING, "load_accelerator_state")
def load_each_rank(
    upstream: Upstream,
    input_dir: Any,
    models: Any,
    optimizers: Any,
    schedulers: Any,
    dataloaders: list[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    for index, loader in enumerate(dataloaders):
        _files_to_load[id(loader)] = RankFiles(input_dir, index, args, kwargs, PATCH.id)
    try:
        return upstream(input_dir, models, optimizers, schedulers, dataloaders, *args, **kwargs)
    finally:
        _files_to_load.clear()


@PATCH.wraps(MODULE, "DataLoaderAdapter.load_state_dict")
def load_own_position(upstream: Upstream, self: Any, state_dict: Any) -> Any:
    if not (has_state(self) and is_loader_state(state_dict)):
        return upstream(self, state_dict)
    state, files = without_entry(state_dict), _files_to_load.get(id(self))
    if files is None:  # The caller has saved this rank's state itself.
        return upstream(self, state)
    entry = None
    if KEY in state_dict:  # Or else it was saved without shimkit, and any file of ours is stale.
        main = read_entry(state_dict[KEY], _adapter.WAY_ROUND)
        entry = _adapter.with_own_files(main, self, files)
    base = base_of(self)
    open_report(base, place_of(self), entry, state, is_first=not files.index)
    if entry and _adapter.is_for_another_layout(self, entry):
        rest = reshare_on_load(base, place_of(self), entry, LAYOUT)
        result = upstream(self, {} if rest else state)  # An empty state only drops the iterator.
        track(base).resume(rest, peek=batches_in_a_peek(self))
        return result
    position = choose_position(base, place_of(self), entry, state, PATCH.id)
    result = upstream(self, (position and position.state) or state)
    if position:
        track(base).resume(StateSource(base, position, PATCH.id), peek=batches_in_a_peek(self))
    return result


@PATCH.wraps(MODULE, "DataLoaderDispatcher.__iter__")
def pad_as_before(upstream: Upstream, self: Any) -> Iterator[Any]:
    pads = has_state(self) and self.state.num_processes > 1 and not self._drop_last
    return _batches(upstream, self) if pads else upstream(self)


def _batches(upstream: Upstream, loader: Any) -> Iterator[Any]:
    """Upstream's first slice of a pass is the padding. Note it, or put the saved one there."""
    from accelerate.utils import recursively_apply

    tracker = track(base_of(loader))
    is_resumed = tracker.source and tracker.is_resuming and not tracker.source.position.has_ended
    saved = tracker.extras.get(PATCH.id) if is_resumed else None

    def slice_padding(slice_batch: Upstream, *args: Any, **kwargs: Any) -> Any:
        padding = slice_batch(*args, **kwargs)
        tensors: list[Any] = []
        recursively_apply(lambda tensor: tensors.append(tensor) or tensor, padding)  # type: ignore[func-returns-value]
        if not saved or len(saved) != len(tensors):
            tracker.extras[PATCH.id] = tensors
            return padding
        replacements = iter(saved)
        return recursively_apply(lambda tensor: next(replacements).to(tensor.device), padding)

    with temporarily(loader, "slice_fn", slice_padding, once=True):
        yield from upstream(loader)


@PATCH.reproducer
def resume_unlike_ranks() -> Seen:
    from shimkit._rigs.accelerate_job import rows_after_resume
    from shimkit._rigs.reproducing import judge

    firsts = [rows[0] for rows in rows_after_resume(saved_at=3, ranks=2, drop_below=6)]
    text = f"2 ranks whose shards differ, resumed at step 3: they go on at rows {firsts}"
    return judge(firsts, healthy=[12, 30], faulty=firsts in ([12, 36], [6, 30]), text=text)
