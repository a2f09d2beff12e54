"""`Trainer` ends an epoch when its own rank has no batch left, whatever the other ranks hold.

These wrappers tell the shared code in `_shards` which part of the loop the rank is in. When an
epoch has ended, that code checks the rank's next collective against what the peers are waiting in.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shimkit._shards.collectives import is_inside_join, track_joins
from shimkit._shards.message import Reporter
from shimkit._shards.monitor import Monitor, innermost, monitored_run
from shimkit._shards.notes import Phase
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "transformers-empty-shard",
    topic="shards",
    symptom="A rank with fewer batches than its peers, or none, saves, evaluates or leaves train() "
    "while they hang or die in a collective. It can save an untrained model.",
    cause="Trainer ends an epoch, or all training, when its own rank has no batch left, whatever "
    "the other ranks hold and even if nothing was trained.",
    cure="Raises EmptyShardError on that rank once a peer is seen to wait for it in vain, or if it "
    "would end with nothing trained. Warns if the ranks only drift into different epochs.",
    window=Window("4.46.1", fault_is_older=True),
    needs=("accelerate", "torch"),
)

_TRAINER, _EVENTS = "transformers.trainer", "transformers.trainer_callback"
_REMEDIES = (
    "set SHIMKIT_ENABLE=transformers-even-epochs, to end each epoch where the first rank runs out",
    "set max_steps, and log, save and evaluate by steps instead of by epoch",
)
_DISPATCH = "set accelerator_config={'dispatch_batches': True}, so that rank 0 reads for all ranks"


@dataclass
class _Run:
    monitor: Monitor
    is_resumed: bool = False
    epoch: int = -1
    batches_done: int = 0
    batches_before_epoch: int = 0
    pass_is_over: bool = True

    def begin_batch(self, step: int) -> None:
        progress = self.monitor.progress
        batches = max(progress.batches, self.batches_done + 1)
        self.monitor.enter(Phase.STEP, progress._replace(step=step, batches=batches))

    def end_pass(self, step: int, *, was_empty: bool) -> None:
        if not self.pass_is_over:
            self.pass_is_over = True
            self.monitor.end_pass(self.epoch, step, ran_out=True, was_empty=was_empty)


# By the id of the callback handler, the one object that the trainer and its events both lead to.
_runs: dict[int, _Run] = {}


@contextlib.contextmanager
def _run_of(trainer: Any) -> Iterator[_Run]:
    args, key = trainer.args, id(trainer.callback_handler)
    remedies: tuple[str, ...] = _REMEDIES
    if getattr(args.accelerator_config, "dispatch_batches", None) is False:
        remedies = (*_REMEDIES, _DISPATCH)
    place = (args.process_index, args.world_size)
    outer = _runs.get(key)
    with monitored_run(
        Reporter(PATCH.id, "transformers Trainer", place, uneven_remedies=remedies)
    ) as monitor:
        try:
            _runs[key] = _Run(monitor)
            yield _runs[key]
        finally:
            del _runs[key]
            if outer:
                _runs[key] = outer


@PATCH.wraps(_TRAINER, "Trainer.train")
def _train(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    with _run_of(self) as run:
        result = upstream(self, *args, **kwargs)
    has_steps_left = self.state.global_step < self.state.max_steps
    if run.is_resumed and has_steps_left and not run.batches_done:
        # No error: the checkpoint may be from the very end of a one-shot stream.
        detail = "It has had no batch since the resume, so nothing was trained."
        run.monitor.reporter.warn(run.monitor.progress.epoch, detail)
    return result


@PATCH.wraps(_EVENTS, "CallbackHandler.on_epoch_begin")
def _on_epoch_begin(upstream: Upstream, self: Any, args: Any, state: Any, *a: Any, **k: Any) -> Any:
    control = upstream(self, args, state, *a, **k)
    if run := _runs.get(id(self)):
        if run.epoch < 0:
            run.is_resumed, run.epoch = state.global_step > 0, int(state.epoch or 0)
        else:
            run.epoch += 1
        run.batches_before_epoch, run.pass_is_over = run.batches_done, False
        run.monitor.enter(Phase.FETCH, run.monitor.progress._replace(step=state.global_step))
    return control


@PATCH.wraps(_TRAINER, "Trainer._get_num_items_in_batch", optional=True)
def _count_tokens(upstream: Upstream, self: Any, batch_samples: Any, *args: Any, **kw: Any) -> Any:
    """A step's first collective, which comes before `on_step_begin`."""
    run = _runs.get(id(self.callback_handler))
    if run and batch_samples and run.monitor.phase is Phase.FETCH:
        run.begin_batch(self.state.global_step)
    return upstream(self, batch_samples, *args, **kw)


@PATCH.wraps(_TRAINER, "Trainer.get_batch_samples")
def _get_batch_samples(
    upstream: Upstream, self: Any, epoch_iterator: Any, num_batches: int, *args: Any, **kwargs: Any
) -> Any:
    """Under FSDP, a step with fewer batches than the peers' hangs before the epoch ends."""
    result = upstream(self, epoch_iterator, num_batches, *args, **kwargs)
    if num_batches > 1 and result[0] and (run := _runs.get(id(self.callback_handler))):
        run.monitor.update(batches=run.batches_done + len(result[0]))
        if len(result[0]) < num_batches:
            run.end_pass(self.state.global_step + 1, was_empty=False)
    return result


@PATCH.wraps(_EVENTS, "CallbackHandler.on_step_begin")
def _on_step_begin(upstream: Upstream, self: Any, args: Any, state: Any, *a: Any, **k: Any) -> Any:
    if run := _runs.get(id(self)):
        run.begin_batch(state.global_step)
    return upstream(self, args, state, *a, **k)


@PATCH.wraps(_EVENTS, "CallbackHandler.on_substep_end")
def _on_substep_end(upstream: Upstream, self: Any, args: Any, state: Any, *a: Any, **k: Any) -> Any:
    if run := _runs.get(id(self)):
        run.batches_done += 1
        run.begin_batch(state.global_step)
    return upstream(self, args, state, *a, **k)


@PATCH.wraps(_EVENTS, "CallbackHandler.on_step_end")
def _on_step_end(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    if run := _runs.get(id(self)):
        run.batches_done += 1
    return upstream(self, *args, **kwargs)


@PATCH.wraps(_TRAINER, "Trainer._maybe_log_save_evaluate")
def _after_step(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = upstream(self, *args, **kwargs)
    run = _runs.get(id(self.callback_handler))
    if run and run.monitor.phase is Phase.STEP:
        run.monitor.enter(Phase.FETCH, run.monitor.progress._replace(step=self.state.global_step))
    return result


@PATCH.wraps(_EVENTS, "CallbackHandler.on_epoch_end")
def _on_epoch_end(
    upstream: Upstream, self: Any, args: Any, state: Any, control: Any, **kwargs: Any
) -> Any:
    if run := _runs.get(id(self)):
        monitor = run.monitor
        monitor.enter(Phase.BETWEEN_EPOCHS, monitor.progress._replace(batches=run.batches_done))
        was_empty = run.batches_done == run.batches_before_epoch
        run.end_pass(state.global_step, was_empty=was_empty)
        is_untrained = not (run.batches_done or run.is_resumed or is_inside_join())
        if control.should_training_stop and is_untrained:  # Saving comes next.
            raise monitor.reporter.error(run.epoch, "It has had no training batch in this run.")
        monitor.warn_of_drift()
        monitor.check_next_collective()
    return upstream(self, args, state, control, **kwargs)


@PATCH.wraps(_TRAINER, "Trainer.evaluation_loop")
def _evaluation_loop(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    training = _runs.get(id(self.callback_handler))
    with contextlib.nullcontext(training) if training else _run_of(self) as run:
        monitor, phase = run.monitor, run.monitor.phase
        monitor.evaluation_epoch = max(run.epoch, 0)
        monitor.enter(Phase.EVALUATION_STEP, monitor.progress._replace(evaluated=1))
        try:
            return upstream(self, *args, **kwargs)
        finally:
            monitor.enter(phase)


@PATCH.wraps(_EVENTS, "CallbackHandler.on_prediction_step")
def _on_prediction_step(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    if (run := _runs.get(id(self))) and run.monitor.phase is Phase.EVALUATION_STEP:
        run.monitor.update(evaluated=run.monitor.progress.evaluated + 1)
    return upstream(self, *args, **kwargs)


@PATCH.wraps("transformers.trainer_pt_utils", "EvalLoopContainer.get_arrays")
def _after_last_evaluation_batch(upstream: Upstream, self: Any) -> Any:
    """The first call after the loop over the batches, and before any slow `compute_metrics`."""
    if (monitor := innermost()) and monitor.phase is Phase.EVALUATION_STEP:
        batches = monitor.progress.evaluated - 1
        communicated = monitor.enter(Phase.EVALUATION, monitor.progress._replace(evaluated=batches))
        monitor.end_evaluation(communicated=communicated)
    return upstream(self)


track_joins(PATCH)


@PATCH.reproducer
def _reproduce() -> Seen:
    import torch
    from transformers import Trainer, TrainingArguments

    from shimkit._rigs.ranks import results_of, run_ranks

    def train(rank: int) -> Any:
        arguments = TrainingArguments(
            "out",
            use_cpu=True,
            max_steps=4,
            per_device_train_batch_size=2,
            dataloader_drop_last=True,
            report_to=[],
            disable_tqdm=True,
        )
        rows = [{"input": torch.ones(1)}] * 3
        # Or accelerate's guard would speak in our place.
        with monitored_run(Reporter(PATCH.id, "the reproducer", (0, 1))):
            return Trainer(torch.nn.Linear(1, 1), arguments, train_dataset=rows).train().global_step

    outcomes = run_ranks(train)
    if all(outcome.error == "EmptyShardError" for outcome in outcomes):
        return Seen(False, "3 rows on 2 ranks with drop_last: EmptyShardError")
    if results_of(outcomes) != [0, 0]:
        raise RuntimeError(f"the ranks were not empty: {outcomes}")
    return Seen(True, "3 rows on 2 ranks with drop_last: train() returned after 0 of 4 steps")
