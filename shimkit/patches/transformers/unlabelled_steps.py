"""A training step without labels is counted in the logged loss."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from shimkit._metrics.absent_loss import BatchLoss
from shimkit._metrics.host_copy import start_host_copy
from shimkit.patching import Patch, Seen, Upstream, Window

_TRAINER = "transformers.trainer"

PATCH = Patch(
    "transformers-unlabelled-steps",
    topic="metrics",
    symptom="A step whose labels are all -100 makes the logged loss too low, too high or NaN.",
    cause="Its loss is 0 / 0. The Trainer adds a guess or the NaN in its place, and divides by the "
    "number of all steps.",
    cure="Averages over the steps that had a label, and logs no loss if none had. The count "
    "travels in the Trainer's own gather. Gradients stay as they are.",
    window=Window("4.46.1", fault_is_older=True),
    needs=("accelerate", "torch"),
)


@dataclass
class _AbsentSteps:
    """Counts in steps, where one absent micro-batch of four is 0.25. `Any` is a device tensor."""

    trainer: Any
    is_counting: bool  # False until it is known that the Trainer's own logging runs.
    micro_batches: int = 0  # In the running step.
    in_step: Any = 0
    since_log: Any = 0
    before_log: float = 0
    steps_at_start: int | None = None
    train_loss: float | None = None  # Set only if it had to be mended.
    # While a loss is being logged:
    summed_loss: Any = None
    read_totals: Callable[[], Any] | None = None  # Gives the loss, the absent steps and all steps.


_run: ContextVar[_AbsentSteps | None] = ContextVar("absent_steps", default=None)


def _run_of(trainer: Any) -> _AbsentSteps | None:
    run = _run.get()
    return run if run and run.trainer is trainer else None


@PATCH.wraps(_TRAINER, "Trainer._inner_training_loop")
def _count_for_one_run(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    logs_as_usual = getattr(self._maybe_log_save_evaluate, "__module__", "") == _TRAINER
    run = _AbsentSteps(self, is_counting=logs_as_usual)
    token = _run.set(run)
    try:
        output = upstream(self, *args, **kwargs)
    finally:
        _run.reset(token)
    if run.train_loss is None:
        return output
    return output._replace(training_loss=run.train_loss)


@PATCH.wraps(_TRAINER, "Trainer.training_step")
def _count_absent_loss(
    upstream: Upstream, self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    batch = BatchLoss(inputs)
    loss = upstream(self, model, inputs, *args, **kwargs)  # Detached, after the backward pass.
    if not (run := _run_of(self)):
        return loss
    if run.steps_at_start is None:
        run.steps_at_start = self.state.global_step
    if not run.is_counting:
        return loss
    run.micro_batches += 1
    if loss.dim() or (is_absent := batch.is_absent(loss)) is None:
        return loss
    # Here and below, a step of one micro-batch is spared an operation.
    run.in_step = is_absent if isinstance(run.in_step, int) else run.in_step.long() + is_absent
    return loss.masked_fill(is_absent, 0)


@PATCH.wraps(_TRAINER, "Trainer._maybe_log_save_evaluate")
def _close_step(upstream: Upstream, self: Any, tr_loss: Any, *args: Any, **kwargs: Any) -> Any:
    if not (run := _run_of(self)):
        return upstream(self, tr_loss, *args, **kwargs)
    if run.micro_batches:
        share = run.in_step / run.micro_batches if run.micro_batches > 1 else run.in_step
        run.since_log = run.since_log + share
    run.is_counting, run.micro_batches, run.in_step, run.summed_loss = True, 0, 0, tr_loss
    total_before = self._total_loss_scalar
    try:
        return upstream(self, tr_loss, *args, **kwargs)
    finally:
        if run.read_totals:
            loss, absent, _ = run.read_totals().tolist()
            if absent:  # The run's total must hold the sum as it was before scaling.
                run.before_log += absent
                self._total_loss_scalar = total_before + loss
        run.summed_loss = run.read_totals = None


@PATCH.wraps(_TRAINER, "Trainer._nested_gather", optional=True)
def _gather_method(upstream: Upstream, self: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return _gather_scaled(lambda sent: upstream(self, sent, *args, **kwargs), tensors)


@PATCH.wraps(_TRAINER, "nested_gather", optional=True)
def _gather_function(upstream: Upstream, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return _gather_scaled(lambda sent: upstream(sent, *args, **kwargs), tensors)


def _gather_scaled(gather: Upstream, tensors: Any) -> Any:
    """Scale the ranks' summed losses so that dividing by all steps gives the real ones' mean."""
    run = _run.get()
    if not run or tensors is None or tensors is not run.summed_loss or tensors.dim():
        return gather(tensors)
    import torch

    own_absent = torch.zeros_like(tensors) + run.since_log
    run.since_log, run.summed_loss = 0, None
    losses, absent = gather(torch.stack([tensors, own_absent])).view(-1, 2).unbind(1)
    absent = absent.mean()
    steps = torch.full_like(
        absent, run.trainer.state.global_step - run.trainer._globalstep_last_logged
    )
    # NumPy takes neither bfloat16 nor the loss of a subclass that has not detached it.
    totals = torch.stack([losses.mean(), absent, steps]).detach()
    run.read_totals = start_host_copy(totals.float() if totals.dtype == torch.bfloat16 else totals)
    return losses * torch.where(absent < steps, steps / (steps - absent), 1.0)


@PATCH.wraps(_TRAINER, "Trainer.log")
def _log_what_was_observed(
    upstream: Upstream, self: Any, logs: dict[str, float], *args: Any, **kwargs: Any
) -> Any:
    if (run := _run_of(self)) and run.read_totals and "loss" in logs:
        _, absent, steps = run.read_totals()
        if absent >= steps:
            # A subclass may read its dict again, with the loss and with what upstream adds.
            observed = {name: value for name, value in logs.items() if name != "loss"}
            result = upstream(self, observed, *args, **kwargs)
            logs.update(observed)
            return result
    elif run and run.steps_at_start is not None and {"train_loss", "total_flos"} <= logs.keys():
        steps = self.state.global_step - run.steps_at_start
        if absent := run.before_log + float(run.since_log):
            logs["train_loss"] *= steps / (steps - absent) if absent < steps else math.nan
            run.train_loss = logs["train_loss"]
    return upstream(self, logs, *args, **kwargs)


@PATCH.reproducer
def _train_with_an_unlabelled_step() -> Seen:
    from shimkit._rigs import tiny_llama
    from shimkit._rigs.reproducing import judge

    def logged_loss(samples: list[int]) -> float:
        trainer = tiny_llama.trainer(samples, logging_steps=len(samples))
        trainer.train()
        return float(trainer.state.log_history[0]["loss"])

    real, padded = logged_loss([0]), logged_loss([0, tiny_llama.UNLABELLED])
    text = f"the logged loss is {real:.2f}, and {padded:.2f} with a step without labels"
    return judge(padded, healthy=real, faulty=padded < real, text=text)
