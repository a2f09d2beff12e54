"""`evaluate` and `predict` count each row once, on real Gloo ranks."""

import itertools
import statistics

import pytest
import torch
import transformers
from transformers import Seq2SeqTrainer, Trainer

from shimkit._rigs import echo_trainer, tiny_llama
from shimkit._rigs.echo_trainer import row
from shimkit._rigs.gathering import Numbers
from support.padding import on_ranks, same_with_and_without, sizes
from support.patches import assert_three_ways, switched

IDS = [
    "transformers-seq2seq-padding",
    "transformers-dispatched-loss",
    "transformers-single-step-loss",
]
SOURCES = ["table", "dispatched", "not dispatched"]


def table(rows):
    return [row(number) for number in range(rows)]


def evaluated(kind, source, rows, size, **options):
    """Return the rows that the metrics and the predictions hold, and the loss."""
    dispatch = {"dispatch_batches": False} if source == "not dispatched" else {}
    options |= {"per_device_eval_batch_size": size, "accelerator_config": dispatch}
    trainer, seen = echo_trainer.trainer(kind, **options), []
    trainer.compute_metrics = lambda outputs: seen.append(outputs) or {}
    data = table(rows) if source == "table" else Numbers(rows, row)
    metrics = trainer.predict(data).metrics if size % 2 else trainer.evaluate(data)
    (outputs,) = seen
    loss = metrics["test_loss" if size % 2 else "eval_loss"]
    return outputs.label_ids.tolist(), outputs.predictions.tolist(), loss


@pytest.mark.parametrize("patch_id", IDS)
def test_three_ways(patch_id):
    assert_three_ways(patch_id, affected=True)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_any_number_of_ranks_gives_the_metrics_of_one_process(ranks):
    cases = [
        (kind, source, rows, size)
        for seed, (kind, source) in enumerate(itertools.product([Trainer, Seq2SeqTrainer], SOURCES))
        for rows, size in sizes(10 * ranks + seed, 3)
    ]

    def is_padded(_, source, rows, size):
        return ranks > 1 and rows % (size * ranks)

    whole = [case for case in cases if not is_padded(*case)]
    with switched(off=["all"]):
        unpatched = on_ranks(lambda _: [evaluated(*case) for case in whole], ranks)[0]
    for results in on_ranks(lambda _: {case: evaluated(*case) for case in cases}, ranks):
        assert [results[case] for case in whole] == unpatched
        for (_, source, rows, size), (labels, predictions, loss) in results.items():
            assert labels == predictions == list(range(rows))
            if ranks == 1:
                continue
            # One rank's last loss may be a mean over both real and repeated rows.
            last = rows % (size * ranks)
            share = -(-last // ranks) if source == "dispatched" else size
            mixed = last % share if last else 0
            bound = mixed * (share - mixed) / share * (rows - 1) / rows if mixed else 0
            assert abs(loss - statistics.fmean(range(rows))) <= bound + 1e-5


@pytest.mark.parametrize(("ranks", "rows", "size"), [(2, 2, 3), (3, 2, 3), (3, 3, 2), (3, 6, 4)])
def test_rows_that_go_round_in_a_single_step_give_the_exact_loss(ranks, rows, size):
    def rank(_):
        cases = itertools.product([Trainer, Seq2SeqTrainer], ["table", "not dispatched"])
        return [evaluated(kind, source, rows, size)[2] for kind, source in cases]

    assert on_ranks(rank, ranks) == [pytest.approx([(rows - 1) / 2] * 4)] * ranks


def test_a_single_step_with_a_batch_without_labels():
    def loss(samples):
        options = {"per_device_eval_batch_size": 2, "logging_nan_inf_filter": False}
        trainer = echo_trainer.trainer(Seq2SeqTrainer, tiny_llama.model(), **options)
        trainer.args.average_tokens_across_devices = False
        trainer.data_collator = transformers.default_data_collator
        return trainer.evaluate(tiny_llama.rows(samples))["eval_loss"]

    def rank(_):
        return loss([0]), loss([tiny_llama.UNLABELLED, tiny_llama.UNLABELLED, 0])

    for real, padded in on_ranks(rank, 3):
        assert padded == pytest.approx(real)


def test_generation_keeps_all_sequences_of_the_real_rows():
    def predict(_):
        config = transformers.T5Config(
            vocab_size=16, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1,
            decoder_start_token_id=0,
        )  # fmt: skip
        torch.manual_seed(0)
        model = transformers.T5ForConditionalGeneration(config)
        options = {"predict_with_generate": True, "per_device_eval_batch_size": 2}
        trainer = echo_trainer.trainer(Seq2SeqTrainer, model, **options)
        rows = [{"input_ids": [2 + n, 3, 1], "labels": [2 + n, 1]} for n in range(5)]
        output = trainer.predict(rows, num_beams=3, num_return_sequences=3, max_length=4)
        return output.predictions.tolist(), output.label_ids.tolist()

    with switched(off=["all"]):
        (alone,) = on_ranks(predict, 1)
    assert [len(each) for each in alone] == [15, 5]
    assert on_ranks(predict) == [alone] * 2


@pytest.mark.parametrize("kind", [Trainer, Seq2SeqTrainer])
def test_padding_and_a_batch_without_labels_together(kind):
    def rank(_):
        def loss(samples, is_stream):
            trainer = echo_trainer.trainer(kind, tiny_llama.model(), logging_nan_inf_filter=False)
            trainer.args.average_tokens_across_devices = False
            trainer.data_collator = transformers.default_data_collator
            rows = tiny_llama.rows(samples)
            data = Numbers(len(rows), rows.__getitem__) if is_stream else rows
            return trainer.evaluate(data)["eval_loss"]

        return loss([0, 1], False), [loss([0, tiny_llama.UNLABELLED, 1], s) for s in (False, True)]

    for real, padded in on_ranks(rank):
        assert padded == pytest.approx([real, real])


def test_a_sampler_of_ones_own_is_gone_by_only_if_its_batches_are_torchs():
    class Part(Seq2SeqTrainer):
        def _get_eval_sampler(self, dataset):
            return range(5)

    class OwnBatches(Seq2SeqTrainer):
        def get_test_dataloader(self, dataset):
            own = [[0, 1], [4, 5]] if self.args.process_index else [[2, 3], [6, 7]]
            collate = self.data_collator
            return torch.utils.data.DataLoader(dataset, batch_sampler=own, collate_fn=collate)

    def predicted(kind):
        trainer = echo_trainer.trainer(kind, per_device_eval_batch_size=2)
        return trainer.predict(table(10)).label_ids.tolist()

    assert on_ranks(lambda _: predicted(Part)) == [[0, 1, 2, 3, 4]] * 2
    assert len(same_with_and_without(lambda _: predicted(OwnBatches))[0]) == 8


def test_programs_that_ask_for_the_padding_or_cut_it_themselves():
    def rank(_):
        asking = echo_trainer.trainer()
        asking.gather_function = asking.accelerator.gather
        cutting = echo_trainer.trainer(Seq2SeqTrainer)
        cut = cutting.predict(table(3)).label_ids[:3].tolist()
        is_reset = cutting.gather_function == cutting.accelerator.gather_for_metrics
        return asking.predict(table(3)).label_ids.tolist(), cut, is_reset

    assert same_with_and_without(rank)[0] == ([0, 1, 2, 0], [0, 1, 2], True)
