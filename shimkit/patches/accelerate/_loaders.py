"""What the resume patches know of a prepared loader with `use_stateful_dataloader=True`."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

MODULE = "accelerate.data_loader"


@dataclass
class Progress:
    """What goes with the loader's state, and is not in it."""

    epoch: int | None = None  # That of the pass which the state describes.
    padding: list[Any] | None = None  # The tensors from which the dispatcher pads the last batch.
    has_read: bool = False
    has_left_pass: bool = False  # The loop over that pass has run to its end.
    epoch_is_from_checkpoint: bool = False


# Kept beside the loaders, so that they pickle and copy as they do without the patches.
_progress: WeakKeyDictionary[Any, Progress] = WeakKeyDictionary()


def is_stateful(loader: Any) -> bool:
    return bool(getattr(loader, "use_stateful_dataloader", False))


def is_dispatched(loader: Any) -> bool:
    return hasattr(loader, "slice_fn")


def progress_of(loader: Any) -> Progress:
    return _progress.setdefault(loader, Progress())
