"""What a checkpoint says of the training data itself, beside the positions in it."""

import contextlib
from typing import Any, TypedDict
from weakref import WeakKeyDictionary

from shimkit._loaders.protocols import reads_a_stream
from shimkit._loaders.sampling import sampling_of
from shimkit._streams.pipeline import steps
from shimkit._streams.readers import streams_in
from shimkit.patches.lightning._adapter import training_loaders

DATA = "shimkit_data"  # In the fit loop's state.


class SavedData(TypedDict):
    outlines: list[str]  # A job's next stage may bring other data.
    reloads_every: int
    loaded_in: int  # The epoch in which the job was last asked for its loaders.


in_checkpoint: WeakKeyDictionary[Any, SavedData] = WeakKeyDictionary()  # By the fit loop.


def data_of(fit_loop: Any) -> SavedData:
    return SavedData(
        outlines=outlines_of(fit_loop),
        reloads_every=int(fit_loop.trainer.reload_dataloaders_every_n_epochs),
        loaded_in=int(max(fit_loop._last_train_dl_reload_epoch, 0)),
    )


def epoch_to_ask_in(fit_loop: Any, to_train: int) -> int:
    """A job that reloads its loaders goes by `current_epoch`. Say which it should see first."""
    saved = in_checkpoint.get(fit_loop)
    upstreams = min(int(fit_loop.epoch_progress.current.completed), to_train)
    if not (saved and saved["reloads_every"] == fit_loop.trainer.reload_dataloaders_every_n_epochs):
        return upstreams
    is_due = to_train - saved["loaded_in"] >= saved["reloads_every"]
    return to_train if is_due and upstreams == to_train else saved["loaded_in"]


def outlines_of(fit_loop: Any) -> list[str]:
    return list(map(_outline_of, training_loaders(fit_loop)))


def _outline_of(loader: Any) -> str:
    """Describe a loader by what stays the same on other ranks, workers or batch size."""
    dataset = getattr(loader, "dataset", None)
    parts: list[object] = [type(loader).__name__, type(dataset).__name__]
    for stream in streams_in(dataset):
        pipeline = stream._ex_iterable
        parts += [type(step).__name__ for step in steps(pipeline)]
        with contextlib.suppress(NotImplementedError):  # A source of the job's own need not say.
            parts.append(pipeline.num_shards)
    if dataset is not None and not reads_a_stream(loader) and (sampling := sampling_of(loader)):
        parts.append(sampling["rows"])
    return " ".join(map(str, parts))
