"""Lightning ends an epoch when its own rank has no batch left, whatever the other ranks hold.

These wrappers tell the shared code in `_shards` which part of the loop the rank is in. When an
epoch has ended, that code checks the rank's next collective against what the peers are waiting in.
"""

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shimkit._shards.collectives import is_inside_join, track_joins
from shimkit._shards.message import STREAM_CAUSES, STREAM_REMEDIES, Reporter
from shimkit._shards.monitor import Monitor, monitored_run
from shimkit._shards.notes import Phase
from shimkit._shards.verdict import SPIN_PASSES
from shimkit.patches.lightning._packages import TRAINER, wraps_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-empty-shard",
    topic="shards",
    symptom="fit() hangs when one rank's stream is empty or shorter. When all are empty, it exits "
    "0 with nothing trained, or spins for ever under max_steps.",
    cause="Only a loader with a length is checked, and only for being empty. Any other epoch ends "
    "on each rank by itself.",
    cure="Raises EmptyShardError on that rank once a peer is seen to wait for it in vain, or if "
    "the fit would spin or end with nothing trained. Warns if the ranks only drift apart.",
    window=Window("2.2.0", fault_is_older=True),
    upstream="https://github.com/Lightning-AI/pytorch-lightning/issues/20404",
    needs=("torch",),
)

_CAUSES = (*STREAM_CAUSES, "a stateful loader was resumed at the end of a pass and never rewinds")
_REMEDIES = (*STREAM_REMEDIES, "make a stateful loader reset its position when a pass ends")
_UNEVEN_REMEDIES = (
    "set SHIMKIT_ENABLE=lightning-even-epochs, which ends each epoch where the first rank runs out",
    "set limit_train_batches to a number of batches that every rank has",
)
# A spin pauses for some 5 s in all, for a buffer that another thread fills. Each pause is a tenth
# of the sum of those before it, so a job whose data does come has lost next to nothing.
_LAST_PAUSE, _PAUSE_GROWTH = 0.5, 1.1
_EPOCH_LOOP = "loops.training_epoch_loop"


@dataclass
class _Run:
    monitor: Monitor
    is_trial: bool = False  # One of the Tuner's fits, which may well have no batch.
    is_resumed: bool = False
    is_fitting: bool = False
    has_trained: bool = False
    pass_is_over: bool = False
    empty_passes: int = 0
    batches_at_broadcast: int | None = None
    step_of_extra_broadcast: int | None = None
    evaluation_communicated: bool = False

    def end_pass(self, trainer: Any, step: int, *, ran_out: bool, was_empty: bool = False) -> None:
        if not self.pass_is_over:
            self.pass_is_over = True
            self.monitor.end_pass(trainer.current_epoch, step, ran_out=ran_out, was_empty=was_empty)


_runs: dict[int, _Run] = {}  # By the id of the trainer.
_wraps = functools.partial(wraps_in, TRAINER, PATCH)


@contextlib.contextmanager
def _run_of(trainer: Any, *, is_trial: bool = False) -> Iterator[_Run]:
    place, key = (trainer.global_rank, trainer.world_size), id(trainer)
    outer = _runs.get(key)
    with monitored_run(
        Reporter(PATCH.id, "Lightning", place, _CAUSES, _REMEDIES, _UNEVEN_REMEDIES)
    ) as monitor:
        try:
            _runs[key] = _Run(monitor, is_trial)
            yield _runs[key]
        finally:
            del _runs[key]
            if outer:
                _runs[key] = outer


@_wraps("trainer.trainer", "Trainer._run_stage")
def _run_stage(upstream: Upstream, self: Any) -> Any:
    with _run_of(self):
        return upstream(self)


@_wraps("loops.fit_loop", "_FitLoop.run")
def _run_fit(upstream: Upstream, self: Any) -> Any:
    trainer = self.trainer
    run = _runs.get(id(trainer))
    if run is None or run.is_fitting:  # The Tuner, before the fit or inside it.
        with _run_of(trainer, is_trial=True) as trial:
            trial.is_fitting = True
            return upstream(self)
    run.is_fitting, run.is_resumed = True, self.epoch_loop.batch_progress.total.ready > 0
    result = upstream(self)
    if not (run.has_trained or _allows_empty(trainer) or 0 in (self.max_epochs, self.max_steps)):
        reporter = run.monitor.reporter
        if self.max_batches == 0 and not run.is_resumed:  # No epoch was begun.
            raise reporter.error(trainer.current_epoch, "The training loader has a length of 0.")
        if self.max_batches == 0 or run.empty_passes > 1:  # One is left by an epoch's last step.
            reporter.warn(trainer.current_epoch, "It has had no training batch since the resume.")
    return result


@_wraps("loops.fit_loop", "_FitLoop.on_run_end")
def _on_fit_end(upstream: Upstream, self: Any) -> Any:
    if run := _runs.get(id(self.trainer)):
        # Lightning would let this rank exit, and its peers die of a closed connection.
        run.monitor.meet("end of training", set(Phase) - {Phase.BETWEEN_EPOCHS})
    return upstream(self)


@_wraps(_EPOCH_LOOP, "_TrainingEpochLoop.run")
def _run_epoch(upstream: Upstream, self: Any, data_fetcher: Any) -> Any:
    if not (run := _runs.get(id(self.trainer))):
        return upstream(self, data_fetcher)
    monitor, batches_before = run.monitor, self.batch_progress.total.ready
    run.pass_is_over = False
    monitor.enter(Phase.FETCH, monitor.progress._replace(step=self._batches_that_stepped))
    result = upstream(self, data_fetcher)
    # With `training_step(dataloader_iter)`, a step begins even if there is nothing to fetch.
    had_batch = data_fetcher.fetched and self.batch_progress.total.ready > batches_before
    was_empty = data_fetcher.done and not had_batch
    step = self._batches_that_stepped
    monitor.enter(Phase.BETWEEN_EPOCHS)
    run.end_pass(self.trainer, step, ran_out=data_fetcher.done, was_empty=was_empty)
    if had_batch:
        run.has_trained, run.empty_passes = True, 0
    elif was_empty:
        run.empty_passes += 1
        if not (run.is_trial or _allows_empty(self.trainer) or is_inside_join()):
            _judge_empty_pass(run, self.trainer)
    monitor.warn_of_drift()
    monitor.check_next_collective()
    return result


def _allows_empty(trainer: Any) -> bool:
    flag = "allow_zero_length_dataloader_with_multiple_devices"
    return any(
        getattr(each, flag, False) for each in (trainer.lightning_module, trainer.datamodule)
    )


def _broadcasts(trainer: Any) -> bool:
    """Say whether this release broadcasts its stop signal ahead of each fetch."""
    return hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")


def _judge_empty_pass(run: _Run, trainer: Any) -> None:
    """This comes before the epoch's checkpoint."""
    reporter, epoch = run.monitor.reporter, trainer.current_epoch
    if not (run.has_trained or run.is_resumed):
        if epoch + 1 == trainer.max_epochs or trainer.should_stop:
            raise reporter.error(
                run.monitor.progress.epoch, "It has had no training batch in this run."
            )
        reporter.warn(epoch, "That is harmless if all ranks get their data in a later epoch.")
    if trainer.max_epochs == -1 and run.empty_passes < SPIN_PASSES:
        time.sleep(_LAST_PAUSE * _PAUSE_GROWTH ** (run.empty_passes + 1 - SPIN_PASSES))
    if trainer.max_epochs == -1 and run.empty_passes >= SPIN_PASSES:
        detail = f"It has had no batch for {SPIN_PASSES} epochs, and no max_epochs ends that."
        raise reporter.error(epoch if run.has_trained else run.monitor.progress.epoch, detail)


@_wraps(_EPOCH_LOOP, "_TrainingEpochLoop.advance")
def _advance(upstream: Upstream, self: Any, data_fetcher: Any) -> Any:
    if run := _runs.get(id(self.trainer)):
        run.monitor.enter(Phase.FETCH)
    return upstream(self, data_fetcher)


@_wraps(_EPOCH_LOOP, "_TrainingEpochLoop._broadcast_sigterm_tensor", optional=True)
def _before_each_fetch(upstream: Upstream, self: Any) -> Any:
    """Newer releases broadcast here, even in an empty pass, and would swallow our error."""
    if run := _runs.get(id(self.trainer)):
        run.monitor.cancel_checks()  # A peer that is still in its epoch has the same broadcast.
        if run.batches_at_broadcast == run.monitor.progress.batches:
            run.step_of_extra_broadcast = self._batches_that_stepped
        run.batches_at_broadcast = run.monitor.progress.batches
        if run.step_of_extra_broadcast == self._batches_that_stepped:
            run.monitor.check_before("broadcast")
    return upstream(self)


@_wraps("trainer.connectors.logger_connector.logger_connector", "_LoggerConnector.on_batch_start")
def _on_batch_start(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The first call with a batch in hand, ahead of the user's hooks."""
    if (run := _runs.get(id(self.trainer))) and run.monitor.phase is Phase.FETCH:
        loop, progress = self.trainer.fit_loop.epoch_loop, run.monitor.progress
        step = loop._batches_that_stepped
        run.monitor.enter(Phase.STEP, progress._replace(step=step, batches=progress.batches + 1))
        if loop.batch_progress.is_last_batch:
            run.end_pass(self.trainer, step + 1, ran_out=True)
    return upstream(self, *args, **kwargs)


@_wraps("strategies.ddp", "DDPStrategy.pre_backward")
def _pre_backward(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The last batch syncs its gradients early, while a peer may go on to its next broadcast."""
    trainer = self.lightning_module.trainer
    if (run := _runs.get(id(trainer))) and run.pass_is_over and run.monitor.phase is Phase.STEP:
        syncs = getattr(self.model, "require_backward_grad_sync", False)
        is_early = not trainer.fit_loop.epoch_loop._accumulated_batches_reached()
        if syncs and is_early and _broadcasts(trainer) and self._model_averaging_period is None:
            group = run.monitor.groups and run.monitor.groups.name_of(self.model.process_group)
            run.monitor.check_before("gradient sync", group or "")
    return upstream(self, *args, **kwargs)


@_wraps("loops.evaluation_loop", "_EvaluationLoop.run")
def _run_evaluation(upstream: Upstream, self: Any) -> Any:
    if not (run := _runs.get(id(self.trainer))):
        return upstream(self)
    monitor, phase = run.monitor, run.monitor.phase
    monitor.evaluation_epoch, run.evaluation_communicated = self.trainer.current_epoch, False
    monitor.enter(Phase.EVALUATION, monitor.progress._replace(evaluated=0))
    if run.is_fitting:  # A rank that has run out validates by itself.
        monitor.check_next_collective()
    result = upstream(self)
    if self.skip:  # Its loaders have a length of 0, so `on_run_end` was not called.
        _end_evaluation(run, self.trainer)
    monitor.enter(phase)
    return result


@_wraps("loops.evaluation_loop", "_EvaluationLoop._evaluation_step")
def _evaluation_step(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not (run := _runs.get(id(self.trainer))):
        return upstream(self, *args, **kwargs)
    progress = run.monitor.progress
    run.monitor.enter(Phase.EVALUATION_STEP, progress._replace(evaluated=progress.evaluated + 1))
    try:
        return upstream(self, *args, **kwargs)
    finally:
        run.evaluation_communicated |= run.monitor.enter(Phase.EVALUATION)


@_wraps("loops.evaluation_loop", "_EvaluationLoop.on_run_end")
def _on_evaluation_end(upstream: Upstream, self: Any) -> Any:
    if run := _runs.get(id(self.trainer)):
        _end_evaluation(run, self.trainer)
    return upstream(self)


def _end_evaluation(run: _Run, trainer: Any) -> None:
    # The peers' first batch broadcast DDP's buffers. This rank's next step will pair with that,
    # unless the release broadcasts its stop signal first.
    will_sync = getattr(trainer.strategy.model, "will_sync_module_buffers", bool)
    owes_broadcast = (
        run.is_fitting
        and not (_broadcasts(trainer) or run.monitor.progress.evaluated)
        and will_sync()
    )
    if owes_broadcast:
        run.monitor.stop_checking()
    run.monitor.end_evaluation(
        communicated=run.evaluation_communicated, can_tell=not owes_broadcast
    )


track_joins(PATCH)


@PATCH.reproducer
def _reproduce() -> Seen:
    from shimkit._rigs.lightning_model import fit_on_two_ranks
    from shimkit._rigs.ranks import results_of

    outcomes = fit_on_two_ranks([], [], max_epochs=3)
    if all(outcome.error == "EmptyShardError" for outcome in outcomes):
        return Seen(False, "an empty stream on 2 ranks: EmptyShardError")
    if results_of(outcomes) != [(3, 0), (3, 0)]:
        raise RuntimeError(f"neither the fault nor the guard: {outcomes}")
    return Seen(True, "an empty stream on 2 ranks: fit() returned after 3 epochs and 0 steps")
