"""Moves a `datasets` stream on to the epoch of a saved position."""

from typing import Any


def advance_epoch(stream: Any, epoch: int) -> None:
    if epoch <= stream.epoch:
        return
    # set_epoch() adds a difference to memory that the workers share, so two would add it twice.
    if hasattr(getattr(stream, "_epoch", None), "fill_"):
        stream._epoch.fill_(epoch)
    else:
        stream.set_epoch(epoch)
