"""Lightning restarts its loops by their counters, and loses track of the loader's passes.

A checkpoint is from inside a pass, or from after it. Inside, the job finishes the step that saved
and goes on. After, the next epoch starts as in any job: hooks first, then a new and whole pass.
This patch sets the counters to say which, for fits whose loaders all have a position.
"""

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from shimkit._loaders.choosing import upstreams_position
from shimkit._loaders.messages import Report
from shimkit._loaders.position import KEY
from shimkit._loaders.protocols import batch_size_of, is_plain, reads_a_stream
from shimkit._loaders.sources import StateSource
from shimkit._loaders.torchdata_state import is_stateful
from shimkit._loaders.tracker import track
from shimkit.patches.lightning._adapter import (
    STOPPED,
    begin_a_pass_to_drop,
    can_have_a_position,
    can_start_again,
    over_own_streams,
    states_by_loader,
    training_loaders,
)
from shimkit.patches.lightning._packages import TRAINER, wraps_in
from shimkit.patches.lightning._restart import (
    Restart,
    has_ended,
    has_other_data,
    reopens_its_epoch,
    set_counters,
)
from shimkit.patches.lightning._saved_data import (
    DATA,
    data_of,
    epoch_to_ask_in,
    in_checkpoint,
)
from shimkit.patching import Patch, Seen, Upstream, Window, is_applied, temporarily

PATCH = Patch(
    "lightning-resume-epoch",
    topic="resume",
    symptom="After a resume, later epochs are cut short, come in epoch 0's order, or train "
    "nothing.",
    cause="The iterator is made before the epoch is set, the loaded state is applied to every "
    "pass, a checkpoint from the end of an epoch restarts inside it, and an epoch that was stopped "
    "counts as done.",
    cure="Goes on in the saved epoch, finishes it once, and starts the next as any other.",
    window=Window("2.2.0"),
    needs=("datasets", "torch", "torchdata"),
)

_GUARD = ("lightning-empty-shard",)


_restarts: WeakKeyDictionary[Any, Restart] = WeakKeyDictionary()  # By the fit loop.
_have_plain_positions: WeakSet[Any] = WeakSet()
_were_stopped: WeakSet[Any] = WeakSet()  # In the middle of their last epoch.
_stops: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()  # From a checkpoint.


@wraps_in(
    TRAINER,
    PATCH,
    "loops.fit_loop",
    "_FitLoop._load_combined_loader_states",
    outside=("lightning-resume-position",),
)
def place_the_checkpoint(upstream: Upstream, self: Any) -> Any:
    states, loaders = self._combined_loader_states_to_load, training_loaders(self)
    stateful = [loaders[index] for index in states_by_loader(self, states)]
    if self not in _restarts:
        has_positions = self in _have_plain_positions and is_applied("lightning-resume-position")
        _have_plain_positions.discard(self)
        metrics = _stops.pop(self, None)
        was_stopped = metrics is not None and not has_other_data(self, states, is_strict=True)
        goes_on = self.restarting or was_stopped
        is_inside = goes_on and not self.epoch_loop.batch_progress.is_last_batch
        plain = [x for x in loaders if is_plain(x) and (is_inside or can_start_again(x))]
        if len(stateful) + len(plain) * has_positions < len(loaders):
            return upstream(self)
        _restarts[self] = restart = set_counters(self, states, stateful, was_stopped)
        if was_stopped:
            self.trainer._logger_connector._callback_metrics.update(metrics)
        _set_sampler_epochs(self)
        is_dropped = restart.pass_is_over and not restart.states_for_next_pass
        if is_dropped and is_stateful(loaders[0]) and (epochs := self.epoch_progress.total.started):
            Report(f"after the end of epoch {epochs - 1}").say_nothing_is_left(PATCH.id)
    result = upstream(self)
    for loader in stateful if self.restarting else ():
        source, state = track(loader).source, loader.next_iter_state
        if state and not (source and source.position.state is state):
            position = upstreams_position(state, batch_size_of(loader))
            track(loader).resume(StateSource(loader, position, PATCH.id))
    return result


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.setup_data")
def load_the_data_of_the_epoch(upstream: Upstream, self: Any) -> Any:
    has_positions = self in _have_plain_positions or self._combined_loader_states_to_load
    if self in _restarts and self._should_reload_train_dl:
        return _reload_before_the_next_pass(upstream, self, _restarts[self])
    if self in _restarts or not (self.trainer.reload_dataloaders_every_n_epochs and has_positions):
        return upstream(self)
    epochs, earlier = self.epoch_progress.current, self._combined_loader
    to_train = epochs.processed - reopens_its_epoch(self, self.restarting or self in _stops)
    epoch = epoch_to_ask_in(self, to_train)

    def ask_in_that_epoch(ask: Upstream) -> Any:
        completed, epochs.completed = epochs.completed, epoch
        try:
            return ask()
        finally:
            epochs.completed = completed

    with temporarily(self._data_source, "dataloader", ask_in_that_epoch, once=True):
        result = upstream(self)
    if self._combined_loader is not earlier:
        self._last_train_dl_reload_epoch = epoch
    return result


def _reload_before_the_next_pass(set_up: Upstream, fit_loop: Any, restart: Restart) -> Any:
    """A loader that is made anew inherits nothing, except through a stream that it shares."""

    def heirs() -> list[Any]:
        stateful = filter(is_stateful, training_loaders(fit_loop))
        return [x.dataset if reads_a_stream(x) else x for x in stateful]

    before, restart.is_reloaded = heirs(), True
    result = set_up(fit_loop)
    if list(map(id, heirs())) != list(map(id, before)):
        restart.states_for_next_pass = []
    return result


@wraps_in(TRAINER, PATCH, "loops.fetchers", "_PrefetchDataFetcher.__iter__")
def wait_for_the_hooks_of_the_epoch(upstream: Upstream, self: Any) -> Any:
    for fit_loop, restart in _restarts.items():
        if fit_loop._data_fetcher is self and restart.is_after_epoch and not restart.is_reloaded:
            return begin_a_pass_to_drop(upstream, self)
    return upstream(self)


def _set_sampler_epochs(fit_loop: Any) -> None:
    """Upstream does this too, but only after the resumed pass has drawn its order."""
    for loader in fit_loop._combined_loader.flattened:
        for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
            if callable(getattr(sampler, "set_epoch", None)):
                sampler.set_epoch(fit_loop.epoch_progress.current.processed)  # type: ignore[union-attr]


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.on_load_checkpoint")
def forget_the_last_restart(upstream: Upstream, self: Any, state_dict: Any) -> Any:
    _restarts.pop(self, None)
    _were_stopped.discard(self)
    _stops.pop(self, None)
    in_checkpoint.pop(self, None)
    if DATA in state_dict:
        in_checkpoint[self] = state_dict[DATA]
    if STOPPED in state_dict and is_applied("lightning-resume-position"):
        _stops[self] = state_dict[STOPPED]
    (_have_plain_positions.add if KEY in state_dict else _have_plain_positions.discard)(self)
    return upstream(self, state_dict)


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.on_advance_end")
def note_a_stop(upstream: Upstream, self: Any) -> Any:
    """Upstream counts an epoch as done although max_time or a callback has cut it short."""
    was_stopped = self.trainer.should_stop and not self.epoch_loop._num_ready_batches_reached()
    (_were_stopped.add if was_stopped else _were_stopped.discard)(self)
    return upstream(self)


def _all_have_positions(fit_loop: Any) -> bool:
    loaders = training_loaders(fit_loop)
    return bool(loaders) and all(map(can_have_a_position, loaders))


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.on_advance_start")
def begin_the_reopened_epoch(upstream: Upstream, self: Any) -> Any:
    """Newer releases leave out on_train_epoch_start in mid-epoch, but call it after a stop."""
    if (restart := _restarts.get(self)) and restart.is_reopened:
        self._restart_stage = None
    return upstream(self)


@wraps_in(
    TRAINER,
    PATCH,
    "loops.fit_loop",
    "_FitLoop.on_save_checkpoint",
    inside=("lightning-resume-position",),
)
def save_what_is_yet_to_be_loaded(upstream: Upstream, self: Any) -> Any:
    saved, restart = upstream(self), _restarts.get(self)
    if restart and restart.states_for_next_pass:
        saved["combined_loader"] = list(restart.states_for_next_pass)
    if not (_all_have_positions(self) and is_applied("lightning-resume-position")):
        return saved
    saved[DATA], total = data_of(self), self.epoch_progress.total
    if self in _were_stopped and has_ended(total) and total.ready == total.started:
        # The public property may compute the metrics, which takes all ranks.
        logged = self.trainer._logger_connector._callback_metrics
        saved[STOPPED] = {name: x.detach() for name, x in logged.items() if hasattr(x, "detach")}
    return saved


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.state_dict")
def save_the_step_as_unfinished(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    saved, restart = upstream(self, *args, **kwargs), _restarts.get(self)
    if restart and restart.step_is_unfinished and self.epoch_loop.restarting:
        for counts in ("total", "current"):
            saved["epoch_loop.batch_progress"][counts]["completed"] -= 1
    return saved


@wraps_in(
    TRAINER,
    PATCH,
    "loops.training_epoch_loop",
    "_TrainingEpochLoop.on_run_start",
    inside=(*_GUARD, "lightning-resume-random"),
)
def start_the_next_pass(upstream: Upstream, self: Any, data_fetcher: Any) -> Any:
    fit_loop = self.trainer.fit_loop
    restart = _restarts.get(fit_loop)
    if restart and self.restarting:
        _go_on_inside_the_epoch(fit_loop, restart)
    if restart is None or self.restarting:
        return upstream(self, data_fetcher)
    _end_the_saved_passes(fit_loop, restart)
    fit_loop._restarting = False
    del _restarts[fit_loop]
    if restart.is_after_epoch:
        # On newer releases, this would keep the iterator that was made before the epoch's hooks.
        fit_loop._resuming_from_checkpoint = False
        loaders = [] if restart.is_reloaded else over_own_streams(training_loaders(fit_loop))
        for loader in loaders:
            loader._iterator = None  # Persistent workers have read ahead.
        if loaders and not self.trainer.current_epoch:  # A hook has reset it.
            iter(data_fetcher)
    return upstream(self, data_fetcher)


@wraps_in(TRAINER, PATCH, "trainer.connectors.data_connector", "_DataConnector.attach_data")
def leave_states_with_their_loaders(
    upstream: Upstream, self: Any, *args: Any, **kwargs: Any
) -> Any:
    """A resumed fit may have had nothing left to do, and the next call may bring other loaders."""
    fit_loop = self.trainer.fit_loop
    if (restart := _restarts.get(fit_loop)) and restart.states_for_next_pass:
        if fit_loop._combined_loader is not None:
            _end_the_saved_passes(fit_loop, restart)
        restart.states_for_next_pass = []
    return upstream(self, *args, **kwargs)


def _end_the_saved_passes(fit_loop: Any, restart: Restart) -> None:
    sources = [track(loader).source for loader in training_loaders(fit_loop)]
    if restart.states_for_next_pass:
        fit_loop._combined_loader_states_to_load = restart.states_for_next_pass
        was_restarting, fit_loop._restarting = fit_loop._restarting, True
        fit_loop._load_combined_loader_states()
        fit_loop._restarting = was_restarting
    for loader, earlier in zip(training_loaders(fit_loop), sources, strict=True):
        if restart.pass_is_over and (source := track(loader).source or earlier):
            source.end_pass(loader)


def _go_on_inside_the_epoch(fit_loop: Any, restart: Restart) -> None:
    """Older releases count the epoch as begun a second time, and step its schedulers twice."""
    for counts in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
        counts.ready = counts.started = counts.processed + 1
    # A plateau scheduler is left to upstream: its metric may be from before the checkpoint.
    schedulers = fit_loop.trainer.lr_scheduler_configs
    if restart.has_metrics or not any(config.reduce_on_plateau for config in schedulers):
        fit_loop._restarting = False


@wraps_in(TRAINER, PATCH, "loops.training_epoch_loop", "_TrainingEpochLoop.advance")
def finish_the_saved_step(upstream: Upstream, self: Any, data_fetcher: Any) -> Any:
    restart = _restarts.get(self.trainer.fit_loop) if self.restarting else None
    if not (restart and restart.has_stepped) or _was_validating(self.val_loop):
        return upstream(self, data_fetcher)
    self.restarting = False
    if restart.step_is_unfinished:
        return None  # Upstream goes on to what follows a step, such as a validation that is due.
    self._batches_that_stepped += not self._should_accumulate()
    if self.batch_progress.is_last_batch:
        raise StopIteration
    return upstream(self, data_fetcher)


def _was_validating(val_loop: Any) -> bool:
    batches = val_loop.batch_progress
    has_begun = batches.current.ready > 0
    return bool(
        batches.current.ready > batches.current.completed
        or (has_begun and not batches.is_last_batch)
    )


@PATCH.reproducer
def resume_between_epochs() -> Seen:
    from shimkit._rigs.lightning_job import fit_and_resume
    from shimkit._rigs.reproducing import judge

    whole, resumed = ([step.row for step in steps] for steps in fit_and_resume(saved_at=10))
    text = f"resumed after epoch 0, it trains on rows {resumed[:3]}; epoch 1 has {whole[10:13]}"
    is_first_order = resumed[:3] == whole[:3]
    return judge(resumed, healthy=whole[10:], faulty=is_first_order or not resumed, text=text)
