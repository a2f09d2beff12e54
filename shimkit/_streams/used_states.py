"""Forgets a stream's loaded state once the pass that began from it is over."""

from typing import Any

from shimkit._streams.pipeline import State
from shimkit._streams.readers import streams_in
from shimkit._streams.side_table import SideTable


class _Offer:
    state: State | None = None  # The loaded state, once an iterator has been made from it.
    used: State | None = None  # The state that was forgotten, until the next set_epoch().


offers = SideTable(_Offer)


def forget(dataset: Any, state: State | None) -> bool:
    is_used = state and state is dataset._starting_state_dict and state["epoch"] <= dataset.epoch
    if is_used:
        offers[dataset].used, dataset._starting_state_dict = state, None
    return bool(is_used)


def forget_all(dataset: Any) -> None:
    """For a pass over a loader's dataset whose end its streams have not seen."""
    for stream in streams_in(dataset):
        forget(stream, stream._starting_state_dict)
