"""`Fabric.save` writes rank 0's loader for all ranks, and nothing of the epoch that it is in."""

from typing import Any

from shimkit._shards.lockstep import Lockstep
from shimkit._streams.loader_passes import follow_resumed_passes, pending_position, resume_from
from shimkit._streams.loader_state import (
    FINISHED,
    Position,
    is_loader_state,
    is_stateful_loader,
    saved_position,
)
from shimkit._streams.pipeline import State
from shimkit._streams.random_state import keeping_torch_generator
from shimkit._streams.rank_positions import Exchange, exchanging_positions
from shimkit.patches.lightning import resume_order, resume_random
from shimkit.patches.lightning._packages import FABRIC, wraps_in
from shimkit.patches.lightning._positions import own_position, state_for_all_ranks
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-fabric-resume",
    topic="resume",
    symptom="After Fabric.load, every rank's StatefulDataLoader goes on from rank 0's position, in "
    "epoch 0's order, and later epochs are cut short.",
    cause="Only rank 0's state is saved, the epoch is not, and the state is applied to every pass.",
    cure="Saves each rank's position and epoch, for one pass. In save(), where all ranks meet "
    "anyway, they send it to rank 0 through the process group's store.",
    window=Window("2.2.0", fault_is_older=True),
    needs=("datasets", "torch", "torchdata"),
)

follow_resumed_passes(PATCH)


class _Saved:
    """Stands in for a loader. Upstream would rebuild a bare state, and fail on a `range` in it."""

    def __init__(self, state: State) -> None:
        self._state = state

    def state_dict(self) -> State:
        return self._state

    def load_state_dict(self, state: State) -> None:
        self._state = state


def _loaders_in(state: Any) -> dict[str, Any]:
    """Return the torchdata loaders among the values, from inside Fabric's own wrapper."""
    items = state.items() if isinstance(state, dict) else ()
    inner = {name: x._dataloader if _is_wrapped(x) else _without_lockstep(x) for name, x in items}
    return {name: loader for name, loader in inner.items() if is_stateful_loader(loader)}


def _is_wrapped(value: Any) -> bool:
    return type(_without_lockstep(value)).__name__ == "_FabricDataLoader"


def _without_lockstep(value: Any) -> Any:
    return value.__wrapped__ if isinstance(value, Lockstep) else value


@wraps_in(FABRIC, PATCH, "fabric", "Fabric.save")
def save_all_positions(
    upstream: Upstream, self: Any, path: Any, state: Any, *args: Any, **kwargs: Any
) -> Any:
    with exchanging_positions(self.global_rank, self.world_size) as exchange:
        return upstream(self, path, _with_all_positions(state, self, exchange), *args, **kwargs)


def _with_all_positions(state: Any, fabric: Any, exchange: Exchange) -> Any:
    for name, loader in _loaders_in(state).items():
        if position := pending_position(loader):
            with keeping_torch_generator():
                own = loader.state_dict()
        elif is_loader_state(own := loader.state_dict()):
            position = Position(state=own, skip=0)
            if _is_wrapped(state[name]):  # The wrapper's count of passes is the sampler's epoch.
                position["epoch"] = max(state[name]._num_iter_calls - 1, 0)
        else:
            continue
        position = resume_order.with_order(position, loader)
        position = resume_random.with_random_state(position, fabric)
        state = state | {name: _Saved(state_for_all_ranks(loader, own, position, exchange))}
    return state


@wraps_in(FABRIC, PATCH, "fabric", "Fabric.load")
def load_own_positions(
    upstream: Upstream, self: Any, path: Any, state: Any = None, *args: Any, **kwargs: Any
) -> Any:
    loaders = _loaders_in(state)
    before = {name: loader.next_iter_state for name, loader in loaders.items()}
    # Upstream unwraps only its own wrapper, and would replace ours with the saved dict.
    in_lockstep = {name: state[name] for name in loaders if isinstance(state[name], Lockstep)}
    for name in in_lockstep:
        state[name] = in_lockstep[name].__wrapped__
    try:
        rest = upstream(self, path, state, *args, **kwargs)
    finally:
        for name, lockstep in in_lockstep.items():
            state[name] = lockstep
    for name, loader in loaders.items():
        if is_loader_state(loaded := loader.next_iter_state) and loaded is not before[name]:
            position = own_position(loader, loaded, self)
            loader.next_iter_state = position["state"]
            resume_from(loader, position)
            resume_order.restore_from(position, loader)
            resume_random.restore_from(position)
            if "epoch" in position and _is_wrapped(state[name]):
                state[name]._num_iter_calls = position["epoch"] + position["state"][FINISHED]
    # For a caller who takes the states from the result, and loads them itself.
    for name, value in list(rest.items()) if isinstance(rest, dict) else ():
        if is_loader_state(value) and (
            own := saved_position(value, self.global_rank, self.world_size)
        ):
            rest[name] = own["state"]
    return rest


@PATCH.reproducer
def resume_unlike_ranks() -> Seen:
    from shimkit._rigs.lightning_job import fabric_rows_after_resume
    from shimkit._rigs.reproducing import judge

    rows = fabric_rows_after_resume()
    text = f"2 ranks whose shards differ, resumed at step 3: they go on at rows {rows}"
    return judge(rows, healthy=[5, 13], faulty=rows == [5, 15], text=text)
