"""`save_state` has all ranks write their loaders' states to the same file.

Here only the first rank of a node writes that file, and each rank writes one of its own. It also
holds the loader's epoch, and the rows from which the dispatcher pads the epoch's last batch.
"""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from shimkit._streams.loader_state import (
    FINISHED,
    KEY,
    Layout,
    Position,
    is_loader_state,
    layout_of,
    position_to_load,
    with_positions,
    without_positions,
)
from shimkit.patches.accelerate._loaders import MODULE, is_dispatched, is_stateful, progress_of
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "accelerate-resume-ranks",
    topic="resume",
    symptom="After load_state, every rank goes on from the position of whichever rank saved last, "
    "and a dispatched epoch's last batch is padded with other rows.",
    cause="All ranks race to write one dl_state_dict.bin, and the padding is not saved.",
    cure="Gives each rank its own file, and names any setting that has changed since the save.",
    window=Window("1.0.0", fault_is_older=True),
    needs=("datasets", "torch", "torchdata"),
)

_CHECKPOINTING = "accelerate.checkpointing"
# By the id of the loader, for the length of a save or a load.
_states_to_save: dict[int, Any] = {}
_files_to_load: dict[int, Callable[[], Any]] = {}


def _own_file(folder: Any, index: int, rank: int) -> str:
    return os.path.join(folder, f"shimkit_loader_{index}_rank_{rank}.bin")


def _process() -> Any:
    from accelerate import PartialState

    return PartialState()


def _layout(loader: Any) -> Layout:
    return layout_of(loader.base_dataloader, _process().num_processes)


@PATCH.wraps(_CHECKPOINTING, "save_accelerator_state")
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
    import torch

    ours = [is_stateful(each) and is_loader_state(each.state_dict()) for each in dataloaders]
    try:
        for index, loader in enumerate(dataloaders):
            if ours[index]:
                rank = _process().process_index
                state = with_positions(
                    loader.state_dict(), _layout(loader), {rank: _position(loader)}
                )
                _states_to_save[id(loader)] = state
                if _process().num_processes > 1:
                    torch.save(state, _own_file(output_dir, index, rank))
        if ours == list(map(is_stateful, dataloaders)) and any(ours):
            dataloaders = dataloaders if _process().is_local_main_process else []
        return upstream(
            output_dir, model_states, optimizers, schedulers, dataloaders, *args, **kwargs
        )
    finally:
        _states_to_save.clear()


def _position(loader: Any) -> Position:
    progress = progress_of(loader)
    position = Position(state=loader.state_dict(), skip=0)
    if progress.epoch is not None:
        position["epoch"] = progress.epoch
    if progress.has_left_pass:
        position["has_left_pass"] = True
    if progress.padding:
        position["padding"] = [tensor.cpu().clone() for tensor in progress.padding]
    return position


@PATCH.wraps(MODULE, "DataLoaderAdapter.state_dict")
def report_with_position(upstream: Upstream, self: Any) -> Any:
    return _states_to_save.get(id(self)) or upstream(self)


@PATCH.wraps(_CHECKPOINTING, "load_accelerator_state")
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
    # After `process_index`, `scaler` and `map_location`, newer releases take torch.load's options.
    options = kwargs.get("load_kwargs") or (args[3] if args[3:] else None) or {}
    for index, loader in enumerate(dataloaders):
        path = _own_file(input_dir, index, _process().process_index)
        _files_to_load[id(loader)] = functools.partial(_read, path, options)
    try:
        return upstream(input_dir, models, optimizers, schedulers, dataloaders, *args, **kwargs)
    finally:
        _files_to_load.clear()


@PATCH.wraps(MODULE, "DataLoaderAdapter.load_state_dict")
def load_own_position(upstream: Upstream, self: Any, state_dict: Any) -> None:
    progress, read_own_file = progress_of(self), _files_to_load.get(id(self))
    progress.epoch_is_from_checkpoint = False
    if not (is_stateful(self) and is_loader_state(state_dict)):
        return upstream(self, state_dict)  # type: ignore[no-any-return]
    if read_own_file is None:  # The caller has saved this rank's state itself.
        return upstream(self, without_positions(state_dict))  # type: ignore[no-any-return]
    # Without our key, the folder was last saved without shimkit, and any file of ours is stale.
    if KEY in state_dict and _process().num_processes > 1:
        state_dict = read_own_file() or state_dict
    position = position_to_load(
        state_dict, _process().process_index, _layout(self), is_shared=is_dispatched(self)
    )
    if "epoch" in position:
        progress.epoch, progress.padding = position["epoch"], position.get("padding")
        progress.has_left_pass = position.get("has_left_pass", False)
        progress.epoch_is_from_checkpoint = True
    upstream(self, position["state"])
    return None


def _read(path: str, options: dict[str, Any]) -> Any:
    """Read our file with the function and the options that upstream has used for its own."""
    import torch
    from accelerate import checkpointing

    if not os.path.exists(path):
        return None
    try:
        return getattr(checkpointing, "load", torch.load)(path, **options)
    except Exception as error:
        raise ValueError(f"{path} is damaged. Resume from an earlier checkpoint.") from error


@PATCH.wraps(MODULE, "DataLoaderDispatcher.__iter__")
def pad_as_before(upstream: Upstream, self: Any) -> Iterator[Any]:
    pads = is_stateful(self) and self.state.num_processes > 1 and not self._drop_last
    return _batches(upstream, self) if pads else upstream(self)


def _batches(upstream: Upstream, loader: Any) -> Iterator[Any]:
    """Upstream's first slice of a pass is the padding. Note it, or put the saved one there."""
    from accelerate.utils import recursively_apply

    progress, slice_batch = progress_of(loader), loader.slice_fn
    loaded = loader.base_dataloader.next_iter_state
    saved = progress.padding if loaded and not loaded.get(FINISHED) else None

    def slice_padding(*args: Any, **kwargs: Any) -> Any:
        loader.slice_fn = slice_batch
        padding = slice_batch(*args, **kwargs)
        tensors: list[Any] = []
        recursively_apply(lambda tensor: tensors.append(tensor) or tensor, padding)  # type: ignore[func-returns-value]
        if not saved or len(saved) != len(tensors):
            progress.padding = tensors
            return padding
        replacements = iter(saved)
        return recursively_apply(lambda tensor: next(replacements).to(tensor.device), padding)

    loader.slice_fn = slice_padding
    try:
        yield from upstream(loader)
    finally:
        if loader.slice_fn is slice_padding:
            loader.slice_fn = slice_batch


@PATCH.reproducer
def resume_unlike_ranks() -> Seen:
    from shimkit._rigs.accelerate_job import rows_after_resume
    from shimkit._rigs.reproducing import judge

    firsts = [rows[0] for rows in rows_after_resume(saved_at=3, ranks=2, drop_below=6)]
    text = f"2 ranks whose shards differ, resumed at step 3: they go on at rows {firsts}"
    return judge(firsts, healthy=[12, 30], faulty=firsts in ([12, 36], [6, 30]), text=text)
