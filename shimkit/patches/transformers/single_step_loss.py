"""With fewer rows than one step holds, eval_loss counts some rows more often than others.

Three rows fill three batches of two as [0, 1], [2, 0] and [1, 2]. The mean of those three losses
is exact, but the Trainer keeps one entry a real row: two of the first loss, and one of the second.
"""

from typing import Any

from shimkit._metrics.padding import Padding, padding_of
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "transformers-single-step-loss",
    topic="metrics",
    symptom="With fewer rows than one evaluation step holds, eval_loss differs from that of one "
    "process.",
    cause="The rows go round to fill the batches, and only the first ranks' losses are kept.",
    cure="Where some batches hold all rows equally often, gives each row the mean loss of those "
    "that hold it. That step gains one gather.",
    window=Window("4.46.1", fault_is_older=True),
    needs=("accelerate", "torch"),
)


@PATCH.wraps(
    "transformers.trainer",
    "Trainer.evaluation_loop",
    inside=("transformers-seq2seq-padding",),
    outside=("transformers-unlabelled-eval", "transformers-dispatched-loss"),
)
def _average_whole_rounds(
    upstream: Upstream, self: Any, dataloader: Any, *args: Any, **kwargs: Any
) -> Any:
    accelerator, ranks = self.accelerator, self.accelerator.num_processes
    if ranks == 1:
        return upstream(self, dataloader, *args, **kwargs)
    padding: Padding | None = None  # Set from the first step until the gather of its loss.

    def predict_first(prediction_step: Upstream, *args: Any, **kwargs: Any) -> Any:
        nonlocal padding
        result = prediction_step(*args, **kwargs)
        is_current = accelerator.gradient_state.active_dataloader is dataloader
        if is_current and getattr(result[0], "ndim", None) == 0:
            padding = padding_of(dataloader, ranks)
        return result

    def gather(gather_function: Upstream, losses: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal padding
        step, padding = padding, None
        kept = gather_function(losses, *args, **kwargs)
        if step is None or not hasattr(kept, "ndim"):
            return kept
        rows = step.in_whole_rounds(ranks).real_rows
        if not (len(kept) == step.real_rows < rows and len(losses) * ranks == step.rows):
            return kept
        return accelerator.gather(losses)[:rows].unflatten(0, (-1, step.real_rows)).mean(0)

    with (
        temporarily(self, "prediction_step", predict_first, once=True),
        temporarily(self, "gather_function", gather),
    ):
        return upstream(self, dataloader, *args, **kwargs)


@PATCH.reproducer
def _evaluate_2_rows_in_batches_of_3() -> Seen:
    from shimkit._rigs import echo_trainer
    from shimkit._rigs.ranks import results_of, run_ranks
    from shimkit._rigs.reproducing import judge

    def evaluate(rank: int) -> float:
        trainer = echo_trainer.trainer(per_device_eval_batch_size=3)
        rows = [echo_trainer.row(0), echo_trainer.row(3)]
        return float(trainer.evaluate(rows)["eval_loss"])

    loss = results_of(run_ranks(evaluate))[0]
    text = f"for two rows whose losses are 0 and 3, two ranks give an eval_loss of {loss}"
    return judge(loss, healthy=1.5, faulty=loss == 1, text=text)
