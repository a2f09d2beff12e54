"""Lightning saves rank 0's stateful loader for all ranks, and after it has fetched the next batch.

Of a plain loader it saves nothing, and starts its data over in mid-epoch. Here a checkpoint holds
each rank's position in each training loader, and `_loaders/sources.py` takes the loader back there.
"""

import functools
import inspect
from collections.abc import Callable, Sized
from typing import Any

from shimkit._loaders.choosing import choose_position, open_report
from shimkit._loaders.exchange import Entries, attempt, from_all_ranks
from shimkit._loaders.formats import read_entry
from shimkit._loaders.messages import warn_of_rows
from shimkit._loaders.order import WORKER_SEED, only_epochs
from shimkit._loaders.position import (
    KEY,
    Entry,
    Position,
    Stamp,
    layout_in,
    new_entry,
    positions_in,
    without_entry,
)
from shimkit._loaders.protocols import is_plain, reads_a_stream
from shimkit._loaders.resharing import reshare
from shimkit._loaders.sampling import is_same_data
from shimkit._loaders.snapshots import state_of
from shimkit._loaders.sources import ReplaySource, SamplerSource, Source, StateSource
from shimkit._loaders.torchdata_state import FINISHED, batches_in, is_stateful
from shimkit._loaders.tracker import follow_passes, is_tracked, track
from shimkit._streams.readers import streams_in
from shimkit._streams.side_table import SideTable
from shimkit.patches.lightning._adapter import (
    LAYOUT,
    WAY_ROUND,
    entry_in,
    gathering,
    is_for_another_layout,
    place_of,
    states_by_loader,
    training_loaders,
)
from shimkit.patches.lightning._packages import TRAINER, wraps_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-resume-position",
    topic="resume",
    symptom="A resume in mid-epoch starts a plain DataLoader over. A StatefulDataLoader loses a "
    "batch, and every rank goes on from rank 0's position.",
    cause="Only a stateful loader is saved, only on rank 0, and with the next batch fetched.",
    cure="Saves each rank's position from before that fetch, and goes on from it. The ranks send "
    "it to the writer in save_checkpoint, and may vote on a skip as they start, where all meet "
    "anyway.",
    window=Window("2.2.0"),
    upstream="https://github.com/Lightning-AI/pytorch-lightning/issues/18780",
    needs=("datasets", "torch", "torchdata"),
)

_REACH = 2  # The batch in hand, and the one fetched ahead.


class _Fit:
    gather: Callable[[Entries], None] | None = None  # During `save_checkpoint`.
    plain_entries: Entries | None = None  # From a checkpoint, until the loaders are there.
    last_positions: dict[int, Position] | None = None  # From before the iterators were dropped.


_fits = SideTable(_Fit)  # By the fit loop.


@wraps_in(TRAINER, PATCH, "trainer.trainer", "Trainer.save_checkpoint")
def gather_in_this_save(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    fit = _fits[self.fit_loop]
    with gathering(self) as fit.gather:
        try:
            return upstream(self, *args, **kwargs)
        finally:
            fit.gather = None


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.on_save_checkpoint")
def save_positions(upstream: Upstream, self: Any) -> Any:
    saved, fit, loaders = upstream(self), _fits[self], training_loaders(self)
    states = saved.get("combined_loader", [])
    # A state with an entry is a loaded one that is yet to be used.
    stateful = {i: n for i, n in states_by_loader(self, states).items() if KEY not in states[n]}
    stamp = Stamp(attempt=attempt(), save=self.epoch_loop.batch_progress.total.processed)
    entries = {
        index: new_entry(stamp, place_of(self.trainer, loaders[index]).layout, [position])
        for index, position in _positions(self, {i: states[n] for i, n in stateful.items()}).items()
    }
    if gather := fit.gather:  # Otherwise, someone wants this rank's checkpoint as a dict.
        fit.gather = None
        gather(entries)
    for index, entry in entries.items():
        if index in stateful:
            states[stateful[index]] = states[stateful[index]] | {KEY: entry}
        else:
            saved.setdefault(KEY, {})[str(index)] = entry
    return saved


def _positions(fit_loop: Any, states: dict[int, Any]) -> dict[int, Position]:
    fetcher, batches = fit_loop._data_fetcher, fit_loop.epoch_loop.batch_progress
    # Without a list of batches, training_step takes them from the iterator itself.
    ahead = 0
    if hasattr(fetcher, "batches"):
        ahead = max(len(fetcher.batches), fetcher.fetched - batches.current.processed)
    iterators = getattr(getattr(fit_loop._combined_loader, "_iterator", None), "iterators", [])
    positions, earlier = {}, _fits[fit_loop].last_positions or {}
    loaders = training_loaders(fit_loop)
    # Their batches may belong together. If one iterable starts over, so must the plain loaders.
    all_go_on = all(is_plain(x) or hasattr(x, "state_dict") for x in loaders)
    for index, loader in enumerate(loaders):
        if index not in states and not (is_plain(loader) and all_go_on):
            continue
        tracker, state = track(loader), states.get(index)
        if fetcher is None and index in earlier:
            own = earlier[index]
            positions[index] = own._replace(
                state=state and own.state and state | own.state, extras=dict(tracker.extras)
            )
            continue
        place, iterator = place_of(fit_loop.trainer, loader), next(iter(iterators[index:]), None)
        own = tracker.position_before(loader, place, state, iterator, ahead=ahead)
        if state is None and not tracker.loaded:
            is_trained = batches.current.ready == batches.current.processed
            own = own._replace(has_ended=batches.is_last_batch and is_trained)
        epoch = max(fit_loop.epoch_progress.current.started - 1, 0)
        positions[index] = own if tracker.loaded else own._replace(epoch=epoch)
    return positions


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.teardown")
def keep_last_positions(upstream: Upstream, self: Any) -> Any:
    """Upstream drops the loaders' iterators here, and `save_checkpoint` may be yet to come."""
    if self._data_fetcher is not None:
        loaders = {i: x for i, x in enumerate(training_loaders(self)) if is_stateful(x)}
        states = {i: state_of(x._iterator) for i, x in loaders.items() if x._iterator is not None}
        _fits[self].last_positions = _positions(self, {i: s for i, s in states.items() if s})
    return upstream(self)


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.on_load_checkpoint")
def note_plain_positions(upstream: Upstream, self: Any, state_dict: Any) -> Any:
    saved = state_dict.get(KEY, {})
    _fits[self].plain_entries = {int(i): read_entry(each, WAY_ROUND) for i, each in saved.items()}
    return upstream(self, state_dict)


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop._load_combined_loader_states")
def load_own_positions(upstream: Upstream, self: Any) -> Any:
    """Upstream calls this whenever it has set up training loaders, resumed or not."""
    loaders, fit = training_loaders(self), _fits[self]
    is_resumed = fit.plain_entries is not None
    plain_entries, fit.plain_entries = fit.plain_entries or {}, None
    for index, loader in enumerate(loaders):
        if is_stateful(loader):
            track(loader).reach = _REACH
        elif is_plain(loader):
            entry = plain_entries.get(index)
            track(loader).resumes_any_pass = False
            if is_resumed and not index and self.trainer.global_step:  # The tuner loads step 0.
                open_report(loader, place_of(self.trainer, loader), entry, None, is_first=True)
            track(loader).resume(source := entry and _plain_source(self, loader, entry))
            if source is None:
                track(loader).report.say(PATCH.id, "with a new pass, as Lightning does")
    states = list(self._combined_loader_states_to_load) if self.restarting else []
    positions, rests = {}, {}
    for index, n in states_by_loader(self, states).items():
        loader, entry, state = loaders[index], entry_in(states[n]), without_entry(states[n])
        place = place_of(self.trainer, loader)
        if not index:
            open_report(loader, place, entry, state, is_first=True)
        if entry and is_for_another_layout(self.trainer, loader, entry):
            rests[index] = reshare(loader, place, entry, LAYOUT)
            states[n] = {} if rests[index] else state  # torchdata passes over an empty state.
        elif position := choose_position(loader, place, entry, state, PATCH.id):
            positions[index], states[n] = position, position.state or state
            if not entry:
                _warn_of_batches_fetched_ahead(self, state)
        self._combined_loader_states_to_load = states
    result = upstream(self)
    for index, position in positions.items():
        track(loaders[index]).resume(StateSource(loaders[index], position, PATCH.id))
    for index, rest in rests.items():
        track(loaders[index]).resume(rest)
    return result


def _warn_of_batches_fetched_ahead(fit_loop: Any, state: Any) -> None:
    trainer, batches = fit_loop.trainer, fit_loop.epoch_loop.batch_progress
    step_takes = inspect.signature(trainer.lightning_module.training_step).parameters
    if "dataloader_iter" in step_takes or 0 <= trainer.max_steps <= trainer.global_step:
        return
    is_inside = batches.current.processed and not (batches.is_last_batch or state[FINISHED])
    if is_inside and batches_in(state) == batches.current.processed + 1:
        warn_of_rows(
            PATCH.id,
            "This checkpoint was saved without shimkit, after Lightning had fetched the next "
            "batch. Each rank loses that batch. Later checkpoints are exact.",
        )


@wraps_in(TRAINER, PATCH, "loops.fetchers", "_DataFetcher.__iter__")
def resume_the_trainers_pass(upstream: Upstream, self: Any) -> Any:
    """A hook that reads the training loader, as for its statistics, gets a whole pass."""
    trackers = map(track, filter(is_tracked, self.combined_loader.flattened))
    waiting = [tracker for tracker in trackers if not tracker.resumes_any_pass]
    for tracker in waiting:
        tracker.resumes_any_pass = True
    try:
        return upstream(self)
    finally:
        for tracker in waiting:
            tracker.resumes_any_pass = False


def _plain_source(fit_loop: Any, loader: Any, entry: Entry) -> Source | None:
    place, saved = place_of(fit_loop.trainer, loader), positions_in(entry)
    if any(from_all_ranks(is_for_another_layout(fit_loop.trainer, loader, entry))):
        if fit_loop.restarting:
            return reshare(loader, place, entry, LAYOUT, needs_evidence=True)
        return Source(loader, Position(has_ended=True, next_order=saved[0].next_order), LAYOUT)
    position = choose_position(loader, place, entry, None, PATCH.id)
    if position is None:
        return None
    if saved[0].has_ended or not fit_loop.restarting:
        return Source(loader, position._replace(has_ended=True), PATCH.id)
    if position.rank == place.rank and not is_same_data(position, loader):
        position = position._replace(first_batch=None, order={WORKER_SEED: None})
    is_stream, is_sized = reads_a_stream(loader), isinstance(loader.dataset, Sized)
    if is_stream and not (is_sized or streams_in(loader.dataset)):
        # It may make up random data without end. Then it has not started over, unless we make it.
        position = position._replace(order=only_epochs(position.order or {}))
    # Without a length, a rank that did not skip with the others would outlast them.
    votes = (is_stream and not is_sized) or len({p.rank for p in saved}) < layout_in(entry).ranks
    evidence = functools.partial(_has_started_over, position, position.rank != place.rank, votes)
    source, position = (
        ReplaySource if is_stream else SamplerSource,
        position._replace(has_ended=False),
    )
    return source(loader, position, PATCH.id, evidence if saved[0].rows else None)


def _has_started_over(
    position: Position, is_borrowed: bool, votes: bool, first: int | None
) -> bool:
    is_same = is_borrowed or (first is not None and first == position.first_batch)
    return all(from_all_ranks(is_same)) if votes else is_same


follow_passes(PATCH)


@PATCH.reproducer
def resume_at_step_three() -> Seen:
    from shimkit._rigs.lightning_job import fit_and_resume
    from shimkit._rigs.reproducing import judge

    row = fit_and_resume(saved_at=3)[1][0].row
    return judge(row, healthy=3, faulty=row == 4, text=f"resumed at step 3, it trains on row {row}")
