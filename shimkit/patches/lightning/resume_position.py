"""Lightning saves rank 0's loader for all ranks, and after it has fetched the next batch."""

import collections
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from shimkit._streams.loader_passes import NO_PEEK, follow_resumed_passes, resume_from
from shimkit._streams.loader_snapshots import Snapshot, Snapshots
from shimkit._streams.loader_state import KEY, Position, is_loader_state, is_stateful_loader
from shimkit._streams.rank_positions import Exchange, exchanging_positions
from shimkit.patches.lightning import resume_order, resume_random
from shimkit.patches.lightning._packages import TRAINER, wraps_in
from shimkit.patches.lightning._positions import (
    loaders_with_states,
    own_position,
    state_for_all_ranks,
    training_loaders,
)
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-resume-position",
    topic="resume",
    symptom="Each resume of a stream behind a StatefulDataLoader loses a batch, and every rank "
    "goes on from rank 0's position.",
    cause="The state is saved when the next batch has been fetched already, and only on rank 0.",
    cure="Saves each rank's position from before that fetch. In save_checkpoint, where all ranks "
    "meet anyway, they send it to rank 0 through the process group's store.",
    window=Window("2.2.0"),
    needs=("datasets", "torch", "torchdata"),
)

follow_resumed_passes(PATCH)


@dataclass
class _Fetches:
    """Where one training loader was before each of its last two fetches."""

    snapshots: Snapshots = field(default_factory=Snapshots)
    before: collections.deque[Snapshot | None] = field(
        default_factory=lambda: collections.deque(maxlen=2)
    )
    at_teardown: Position | None = None


_fetches: WeakKeyDictionary[Any, _Fetches] = WeakKeyDictionary()
_saving: dict[int, Exchange] = {}  # By the id of the trainer.


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop._load_combined_loader_states")
def load_own_positions(upstream: Upstream, self: Any) -> Any:
    """Upstream calls this whenever it has set up training loaders, resumed or not."""
    for loader in filter(is_stateful_loader, self._combined_loader.flattened):
        _fetches[loader] = _Fetches()
    states = list(self._combined_loader_states_to_load) if self.restarting else []
    loaders = loaders_with_states(self, states)
    positions = {i: own_position(loader, states[i], self.trainer) for i, loader in loaders.items()}
    for index, position in positions.items():
        states[index] = position["state"]
        self._combined_loader_states_to_load = states
    result = upstream(self)
    for index, position in positions.items():
        if is_loader_state(loaded := loaders[index].next_iter_state):
            position["state"] = loaded  # A subclass may have passed on a copy.
        resume_from(loaders[index], position, peek=NO_PEEK)
        resume_order.restore_from(position, loaders[index])
    return result


@wraps_in(TRAINER, PATCH, "loops.fetchers", "_DataFetcher.__next__")
def note_position(upstream: Upstream, self: Any) -> Any:
    if _fetches and _fetches_ahead(self):
        for loader in filter(is_stateful_loader, self.combined_loader.flattened):
            if (fetches := _fetches.get(loader)) and loader._iterator is not None:
                fetches.before.append(fetches.snapshots.take(loader._iterator))
    return upstream(self)


def _fetches_ahead(fetcher: Any) -> bool:
    return getattr(fetcher, "prefetch_batches", 0) == 1 and fetcher.length is None


@wraps_in(TRAINER, PATCH, "trainer.trainer", "Trainer.save_checkpoint")
def note_that_all_ranks_save(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    with exchanging_positions(self.global_rank, self.world_size) as exchange:
        _saving[id(self)] = exchange
        try:
            return upstream(self, *args, **kwargs)
        finally:
            _saving.pop(id(self), None)


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.on_save_checkpoint")
def save_all_positions(upstream: Upstream, self: Any) -> Any:
    saved, trainer = upstream(self), self.trainer
    if (exchange := _saving.get(id(trainer))) is None:
        return saved  # Someone wants this rank's checkpoint as a dict.
    states = saved.get("combined_loader", [])
    for index, loader in loaders_with_states(self, states).items():
        if KEY not in states[index]:  # Otherwise it is a loaded state that is yet to be used.
            position = _before_fetching_ahead(self, loader) or Position(state=states[index], skip=0)
            if position["state"] is not states[index]:  # It lacks any keys that a subclass adds.
                position = position | {"state": states[index] | position["state"]}
            position = resume_order.with_order(position, loader)
            position = resume_random.with_random_state(position, trainer)
            states[index] = state_for_all_ranks(loader, states[index], position, exchange)
    return saved


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.teardown")
def keep_last_positions(upstream: Upstream, self: Any) -> Any:
    """Upstream drops the loaders' iterators here, and `save_checkpoint` may be yet to come."""
    loaders = training_loaders(self) if self._data_fetcher is not None else []
    for loader in filter(is_stateful_loader, loaders):
        if (fetches := _fetches.get(loader)) and loader._iterator is not None:
            now = Snapshots().take(loader._iterator)
            fetches.at_teardown = _before_fetching_ahead(self, loader) or (now and now.position())
    return upstream(self)


def _before_fetching_ahead(fit_loop: Any, loader: Any) -> Position | None:
    fetcher, fetches = fit_loop._data_fetcher, _fetches.get(loader)
    if fetches and fetcher is None:
        return fetches.at_teardown
    if not (fetches and _fetches_ahead(fetcher)):
        return None
    batches = fit_loop.epoch_loop.batch_progress.current
    # A batch that is in hand but not yet trained on has to be read again too.
    back = 2 if batches.ready > batches.processed else len(fetcher.batches)
    snapshot = fetches.before[-back] if 0 < back <= len(fetches.before) else None
    return snapshot.position() if snapshot else None


@PATCH.reproducer
def resume_at_step_three() -> Seen:
    from shimkit._rigs.lightning_job import fit_and_resume
    from shimkit._rigs.reproducing import judge

    row = fit_and_resume(saved_at=3)[1][0].row
    return judge(row, healthy=3, faulty=row == 4, text=f"resumed at step 3, it trains on row {row}")
