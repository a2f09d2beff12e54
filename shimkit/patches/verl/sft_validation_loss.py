"""SFT's val/loss is a mean over batches, and counts those that have no token to learn."""

import math
from contextvars import ContextVar
from typing import Any

from shimkit.patches.verl._absent import ABSENT, is_absent
from shimkit.patches.verl._padding import flat
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "verl-sft-validation-loss",
    topic="metrics",
    symptom="In SFT, a validation batch without an unmasked token dilutes val/loss.",
    cause="verl-zero-loss turns that batch's NaN into a zero, which is averaged with the others.",
    cure="Takes the mean over the other batches.",
    window=Window("0.7.1", fault_is_older=True),
    requires=("verl-zero-loss",),
    needs=("hydra", "torchdata"),
)

# The loss of each validation batch since a loss was last logged.
_losses: ContextVar[list[float] | None] = ContextVar("validation_losses", default=None)


@PATCH.wraps("verl.trainer.sft_trainer", "SFTTrainer.fit")
@PATCH.wraps("verl.trainer.sft_trainer_ray", "SFTTrainer.fit")
def record_validation_losses(upstream: Upstream, self: Any) -> Any:
    losses: list[float] = []

    def record(infer_batch: Upstream, data: Any, *args: Any, **kwargs: Any) -> Any:
        output = infer_batch(data, *args, **kwargs)
        result = output.get() if hasattr(output, "futures") else output
        if result is not None and "metrics" in result:
            loss = result["metrics"]["loss"]  # Over all ranks.
            losses.append(ABSENT if loss == 0 and not flat(data["loss_mask"]).any() else loss)
        return output

    token = _losses.set(losses)
    try:
        # The client is the worker itself, or on Ray a group of workers.
        with temporarily(self.training_client, "infer_batch", record, patch=PATCH):
            return upstream(self)
    finally:
        _losses.reset(token)


@PATCH.wraps("verl.utils.tracking", "Tracking.log")
def average_real_batches(
    upstream: Upstream, self: Any, data: Any, *args: Any, **kwargs: Any
) -> Any:
    if (losses := _losses.get()) and "val/loss" in data:
        real = [loss for loss in losses if not is_absent(loss)]
        if len(real) < len(losses):
            data["val/loss"] = sum(real) / len(real) if real else math.nan
        losses.clear()
    elif losses and "train/loss" in data:
        losses.clear()  # A user's worker may infer during a training step, too.
    return upstream(self, data, *args, **kwargs)


@PATCH.reproducer
def validate_with_a_masked_batch() -> Seen:
    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.verl_samples import PADDING
    from shimkit._rigs.verl_sft import validation_losses

    real, padded = validation_losses([0], [0, PADDING])
    text = f"val/loss is {real:.3f}, and {padded:.3f} with a masked batch"
    return judge(padded, healthy=real, faulty=padded == real / 2 or math.isnan(padded), text=text)
