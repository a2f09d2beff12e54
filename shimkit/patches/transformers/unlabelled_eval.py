"""An evaluation batch without labels is counted in eval_loss."""

import math
from typing import Any

from shimkit._metrics.absent_loss import BatchLoss
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "transformers-unlabelled-eval",
    topic="metrics",
    symptom="One evaluation batch whose labels are all -100 makes eval_loss NaN. Under TRL, it "
    "makes eval_loss too low.",
    cause="That batch's loss is 0 / 0, or zero in TRL, and is averaged with the others. Newer "
    "releases drop a NaN only under logging_nan_inf_filter.",
    cure="Averages over the batches that had a label. Flags travel in the Trainer's own gather.",
    window=Window("4.46.1", fault_is_older=True),
    needs=("accelerate", "torch"),
)


class _LossRecorder:
    """For one evaluation, keeps the gathered losses with a flag for those that are absent."""

    def __init__(self) -> None:
        self._is_absent: Any = None  # Set from a step until the gather of its loss, which is next.
        self.pairs: list[Any] = []

    def prediction_step(
        self, predict: Upstream, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        import torch

        batch = BatchLoss(inputs)
        result = predict(model, inputs, *args, **kwargs)
        if torch.is_tensor(loss := result[0]):
            flag = batch.is_absent(loss)
            self._is_absent = loss.new_zeros(()) if flag is None else flag.all().to(loss.dtype)
        return result

    def gather_function(self, gather: Upstream, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        import torch

        flag, self._is_absent = self._is_absent, None
        if flag is None or not torch.is_tensor(tensors) or tensors.dim() != 1:
            return gather(tensors, *args, **kwargs)
        pairs = gather(torch.stack([tensors, flag.expand_as(tensors)], 1), *args, **kwargs)
        if isinstance(pairs, list):  # With eval_use_gather_object.
            self.pairs += [pair.to(flag.device)[None] for pair in pairs]
            return [pair[0] for pair in pairs]
        self.pairs.append(pairs)
        return pairs[:, 0].contiguous()


@PATCH.wraps("transformers.trainer", "Trainer.evaluation_loop")
def _average_labelled_batches(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    # On the instance, as subclasses replace prediction_step without calling the Trainer's.
    recorder = _LossRecorder()
    with (
        temporarily(self, "prediction_step", recorder.prediction_step),
        temporarily(self, "gather_function", recorder.gather_function),
    ):
        output = upstream(self, *args, **kwargs)
    key = (args[4] if len(args) > 4 else kwargs.get("metric_key_prefix", "eval")) + "_loss"
    if recorder.pairs and key in output.metrics:
        output.metrics[key] = _without_absent(output.metrics[key], recorder.pairs)
    return output


def _without_absent(logged: float, pairs: list[Any]) -> float:
    import numpy as np
    import torch

    losses, is_absent = torch.cat(pairs).detach().cpu().float().numpy().T
    if not is_absent.any():
        return logged

    def mean(values: Any) -> float:
        return float(values.mean()) if len(values) else math.nan

    # Newer releases leave out real NaNs too, under logging_nan_inf_filter.
    for is_counted in (np.full(len(losses), True), np.isfinite(losses)):
        if np.isclose(mean(losses[is_counted]), logged, rtol=1e-2, equal_nan=True):
            return mean(losses[is_counted & (is_absent == 0)])
    return logged  # compute_metrics has given a loss of its own.


@PATCH.reproducer
def _evaluate_with_an_unlabelled_batch() -> Seen:
    from shimkit._rigs import tiny_llama
    from shimkit._rigs.reproducing import judge

    trainer = tiny_llama.trainer([], logging_nan_inf_filter=False)
    real, padded = (
        trainer.evaluate(tiny_llama.rows(samples))["eval_loss"]
        for samples in ([0], [0, tiny_llama.UNLABELLED])
    )
    text = f"eval_loss is {real:.2f}, and {padded:.2f} with a batch without labels"
    return judge(padded, healthy=real, faulty=math.isnan(padded), text=text)
