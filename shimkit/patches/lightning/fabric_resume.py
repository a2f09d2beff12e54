"""`Fabric.save` writes rank 0's loader for all ranks, and nothing of the epoch that it is in."""

from typing import Any

from shimkit._loaders.choosing import choose_position, open_report
from shimkit._loaders.exchange import attempt
from shimkit._loaders.formats import read_entry
from shimkit._loaders.position import (
    KEY,
    Position,
    Stamp,
    layout_in,
    new_entry,
    positions_in,
    without_entry,
)
from shimkit._loaders.resharing import reshare_on_load
from shimkit._loaders.sources import StateSource
from shimkit._loaders.torchdata_state import is_loader_state
from shimkit._loaders.tracker import track
from shimkit._streams.pipeline import State
from shimkit.patches.lightning._adapter import (
    LAYOUT,
    WAY_ROUND,
    LoadedState,
    data_parallel_rank_and_size,
    entry_in,
    gathering,
    is_fabrics_wrapper,
    is_for_another_layout,
    loaders_in,
    place_of,
)
from shimkit.patches.lightning._packages import FABRIC, wraps_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-fabric-resume",
    topic="resume",
    symptom="After Fabric.load, every rank's StatefulDataLoader goes on from rank 0's position, in "
    "epoch 0's order, and later epochs are cut short.",
    cause="Only rank 0's state is saved, the epoch is not, and the state is applied to every pass.",
    cure="Saves each rank's position and epoch, for one pass. In save(), where all ranks meet "
    "anyway, they send it to the rank that writes.",
    window=Window("2.2.0", fault_is_older=True),
    requires=("torchdata-resumed-pass",),
    needs=("datasets", "torch", "torchdata"),
)


class _StandIn:
    """Takes a loader's place. Upstream would rebuild a bare state, and fail on a `range` in it."""

    def __init__(self, state: State | None = None) -> None:
        self.state = state

    def state_dict(self) -> State | None:
        return self.state

    def load_state_dict(self, state: State) -> None:
        self.state = state


@wraps_in(FABRIC, PATCH, "fabric", "Fabric.save")
def save_all_positions(
    upstream: Upstream, self: Any, path: Any, state: Any, *args: Any, **kwargs: Any
) -> Any:
    entries, stand_ins = {}, {}
    for name, loader in loaders_in(state).items():
        tracker, place = track(loader), place_of(self, loader)
        if is_fabrics_wrapper(state[name]) and not tracker.loaded:
            # The wrapper's count of passes is the sampler's epoch.
            tracker.epoch = max(state[name]._num_iter_calls - 1, 0)
        own = loader.state_dict()
        if is_loader_state(own):
            position = tracker.position(loader, place, own)
            entries[name] = new_entry(Stamp(attempt=attempt(), save=0), place.layout, [position])
            own = own | {KEY: entries[name]}
        stand_ins[name] = _StandIn(own)
    with gathering(self) as gather:
        gather(entries)
        return upstream(self, path, {**state, **stand_ins} if stand_ins else state, *args, **kwargs)


@wraps_in(FABRIC, PATCH, "fabric", "Fabric.load")
def load_own_positions(
    upstream: Upstream, self: Any, path: Any, state: Any = None, *args: Any, **kwargs: Any
) -> Any:
    loaders = loaders_in(state)
    given = {name: state[name] for name in loaders}
    for name in loaders:
        state[name] = _StandIn()
    try:
        rest = upstream(self, path, state, *args, **kwargs)
        loaded = {name: state[name] for name in loaders}
    finally:
        for name in loaders:
            state[name] = given[name]
    for index, (name, loader) in enumerate(loaders.items()):
        # From a sharded checkpoint, upstream loads no object, and puts its state in its place.
        is_replaced = not isinstance(loaded[name], _StandIn)
        if (saved := loaded[name] if is_replaced else loaded[name].state) is None:
            continue
        position = _load(self, loader, saved, is_first=not index)
        if is_fabrics_wrapper(given[name]):
            if position and position.epoch is not None:
                given[name]._num_iter_calls = position.epoch + position.has_ended
        elif is_replaced and position:  # The job may go on to load that state itself.
            state[name] = LoadedState(
                without_entry(saved) if position.state is None else position.state
            )
            state[name].loader = loader
        elif is_replaced:
            state[name] = saved
    # For a caller who takes the states from the result, and loads them itself.
    for name, value in list(rest.items()) if isinstance(rest, dict) else ():
        if is_loader_state(value) and KEY in value:
            rest[name] = _own_state(self, value)
    return rest


def _load(fabric: Any, loader: Any, saved: Any, *, is_first: bool) -> Position | None:
    if not is_loader_state(saved):
        loader.load_state_dict(saved)
        return None
    entry, state = entry_in(saved), without_entry(saved)
    open_report(loader, place_of(fabric, loader), entry, state, is_first=is_first)
    if entry and is_for_another_layout(fabric, loader, entry):
        rest = reshare_on_load(loader, place_of(fabric, loader), entry, LAYOUT)
        loader.load_state_dict({} if rest else state)  # torchdata passes over an empty state.
        track(loader).resume(rest, peek=1)
        return rest.position._replace(state={}) if rest else None
    position = choose_position(loader, place_of(fabric, loader), entry, state, PATCH.id)
    loader.load_state_dict((position and position.state) or state)
    track(loader).resume(position and StateSource(loader, position, PATCH.id), peek=1)
    return position


def _own_state(fabric: Any, saved: State) -> State:
    entry, (rank, ranks) = read_entry(saved[KEY], WAY_ROUND), data_parallel_rank_and_size(fabric)
    own = (each.state for each in positions_in(entry) if each.rank == rank and each.state)
    return next(own, saved) if layout_in(entry).ranks == ranks else saved


@PATCH.reproducer
def resume_unlike_ranks() -> Seen:
    from shimkit._rigs.lightning_job import fabric_rows_after_resume
    from shimkit._rigs.reproducing import judge

    rows = fabric_rows_after_resume()
    text = f"2 ranks whose shards differ, resumed at step 3: they go on at rows {rows}"
    return judge(rows, healthy=[5, 13], faulty=rows == [5, 15], text=text)
