"""In the last batch of a dispatched stream, eval_loss counts rank 0's rows for the others'."""

import math
from typing import Any

from shimkit._metrics.padding import is_dispatched
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "transformers-dispatched-loss",
    topic="metrics",
    symptom="On several ranks, the eval_loss of a stream differs from that of one process.",
    cause="The ranks share out the last rows evenly, but each repeats its loss as for a full "
    "batch. Cutting the gathered losses to the number of rows then keeps the first ranks' alone.",
    cure="Repeats a rank's last loss once for each row that it holds.",
    window=Window("4.46.1", fault_is_older=True),
    needs=("accelerate", "torch"),
)


@PATCH.wraps(
    "transformers.trainer",
    "Trainer.evaluation_loop",
    inside=("transformers-seq2seq-padding", "transformers-unlabelled-eval"),
)
def _weigh_the_last_losses_by_rows(
    upstream: Upstream, self: Any, dataloader: Any, *args: Any, **kwargs: Any
) -> Any:
    ranks = self.accelerator.num_processes
    if ranks == 1 or not is_dispatched(dataloader) or dataloader.split_batches:
        return upstream(self, dataloader, *args, **kwargs)
    is_loss_next = False

    def predict(prediction_step: Upstream, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_loss_next
        loss, *_ = result = prediction_step(*args, **kwargs)
        is_loss_next = dataloader.end_of_dataloader and getattr(loss, "ndim", None) == 0
        return result

    def gather(gather_function: Upstream, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_loss_next
        if is_loss_next:
            tensors, is_loss_next = tensors[: math.ceil(dataloader.remainder / ranks)], False
        return gather_function(tensors, *args, **kwargs)

    with (
        temporarily(self, "prediction_step", predict),
        temporarily(self, "gather_function", gather),
    ):
        return upstream(self, dataloader, *args, **kwargs)


@PATCH.reproducer
def _evaluate_a_stream_of_2_rows() -> Seen:
    from shimkit._rigs import echo_trainer
    from shimkit._rigs.gathering import Numbers
    from shimkit._rigs.ranks import results_of, run_ranks
    from shimkit._rigs.reproducing import judge

    def evaluate(rank: int) -> Any:
        trainer = echo_trainer.trainer(per_device_eval_batch_size=2)
        return trainer.evaluate(Numbers(2, echo_trainer.row))["eval_loss"]

    loss = results_of(run_ranks(evaluate))[0]
    text = f"for two rows whose losses are 0 and 1, two ranks give an eval_loss of {loss}"
    return judge(loss, healthy=0.5, faulty=loss == 0, text=text)
