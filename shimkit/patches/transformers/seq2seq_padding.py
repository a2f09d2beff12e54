"""Seq2SeqTrainer evaluates and predicts the rows that only pad the ranks."""

from typing import Any

from shimkit._metrics.padding import padding_of
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "transformers-seq2seq-padding",
    topic="metrics",
    symptom="On several ranks, Seq2SeqTrainer.evaluate and predict count 16 rows for 9.",
    cause="It gathers without cutting the last batch's padding, since generation may return "
    "several sequences for a row.",
    cure="Cuts the padding's share from each gathered tensor that has the same number of entries "
    "for every row. The batches stay as they are.",
    window=Window("4.46.1", fault_is_older=True),
    upstream="https://github.com/huggingface/transformers/issues/30767",
    needs=("accelerate", "torch"),
)


@PATCH.wraps(
    "transformers.trainer", "Trainer.evaluation_loop", outside=("transformers-unlabelled-eval",)
)
def _gather_real_rows(
    upstream: Upstream, self: Any, dataloader: Any, *args: Any, **kwargs: Any
) -> Any:
    accelerator = self.accelerator
    is_seq2seq = any(kind.__name__ == "Seq2SeqTrainer" for kind in type(self).__mro__)
    if not is_seq2seq or self.gather_function != accelerator.gather:
        return upstream(self, dataloader, *args, **kwargs)
    from accelerate.utils import recursively_apply

    def gather_without_padding(gather: Upstream, tensors: Any) -> Any:
        gathered = gather(tensors)
        # Behind another loader, which may read ahead, accelerate's can be at a later batch.
        is_current = accelerator.gradient_state.active_dataloader is dataloader
        if not (is_current and (padding := padding_of(dataloader, accelerator.num_processes))):
            return gathered

        def cut(tensor: Any) -> Any:
            per_row, rest = divmod(len(tensor), padding.rows)
            return tensor if rest else tensor[: per_row * padding.real_rows]

        return recursively_apply(cut, gathered)

    with temporarily(self, "gather_function", gather_without_padding):
        return upstream(self, dataloader, *args, **kwargs)


@PATCH.reproducer
def _predict_3_rows() -> Seen:
    from transformers import Seq2SeqTrainer

    from shimkit._rigs import echo_trainer
    from shimkit._rigs.ranks import results_of, run_ranks
    from shimkit._rigs.reproducing import judge

    def predict(rank: int) -> Any:
        rows = [echo_trainer.row(number) for number in range(3)]
        return echo_trainer.trainer(Seq2SeqTrainer).predict(rows).label_ids.tolist()

    rows = results_of(run_ranks(predict))[0]
    text = f"for 3 rows, two ranks predict the rows {rows}"
    return judge(rows, healthy=[0, 1, 2], faulty=rows == [0, 1, 2, 0], text=text)
