"""Puts every rank's position into the one checkpoint of a Lightning or Fabric job."""

from collections.abc import Callable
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
from shimkit._streams.rank_positions import gather_positions
from shimkit.patching import Patch, Upstream

TRAINER = ("lightning.pytorch", "pytorch_lightning")
FABRIC = ("lightning.fabric", "lightning_fabric")


def wraps_in(
    packages: tuple[str, ...], patch: Patch, module: str, attribute: str, **order: Any
) -> Callable[[Upstream], Upstream]:
    """Like `patch.wraps`, for a function that is published in several packages."""

    def declare(fix: Upstream) -> Upstream:
        for package in packages:
            patch.wraps(f"{package}.{module}", attribute, **order)(fix)
        return fix

    return declare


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


def state_for_all_ranks(loader: Any, state: State, own: Position, job: Any) -> State:
    """Call on all ranks. `job` is the trainer or the Fabric object."""
    positions = gather_positions(own, job.global_rank, job.world_size)
    return with_positions(state, layout_of(loader, job.world_size), positions)


def own_position(loader: Any, state: State, job: Any) -> Position:
    layout = layout_of(loader, job.world_size)
    return position_to_load(state, job.global_rank, layout, is_shared=False)
