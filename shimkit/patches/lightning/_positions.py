"""Puts every rank's position into the one checkpoint of a Lightning or Fabric job."""

from typing import Any

from shimkit._streams.loader_state import (
    Position,
    is_loader_state,
    is_stateful_loader,
    layout_of,
    position_to_load,
    with_positions,
)
from shimkit._streams.pipeline import State
from shimkit._streams.rank_positions import Exchange


def training_loaders(fit_loop: Any) -> list[Any]:
    """Upstream forgets them in `test()` or `predict()`, and so do jobs that force a reload."""
    combined = fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def loaders_with_states(fit_loop: Any, states: list[Any]) -> dict[int, Any]:
    """Return the torchdata loaders of a fit, by their index in the list of loader states."""
    everything = training_loaders(fit_loop) if states else []
    loaders = [x for x in everything if hasattr(x, "state_dict") and hasattr(x, "load_state_dict")]
    pairs = enumerate(zip(loaders, states, strict=True)) if len(loaders) == len(states) else ()
    return {i: x for i, (x, state) in pairs if is_stateful_loader(x) and is_loader_state(state)}


def state_for_all_ranks(loader: Any, state: State, own: Position, exchange: Exchange) -> State:
    """Call on all ranks."""
    return with_positions(state, layout_of(loader, exchange.world_size), exchange.gather(own))


def own_position(loader: Any, state: State, job: Any) -> Position:
    """`job` is the trainer or the Fabric object."""
    layout = layout_of(loader, job.world_size)
    return position_to_load(state, job.global_rank, layout, is_shared=False)
