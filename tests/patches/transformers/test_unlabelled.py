"""Steps, batches and ranks without labels, through the real Trainer and on real Gloo ranks."""

import math
import random

import pytest
import torch
import transformers
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from shimkit._metrics.absent_loss import BatchLoss
from shimkit._rigs import tiny_llama
from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._rigs.tiny_llama import UNLABELLED, rows
from support.absent_losses import Waits, chunks, close_to, mean, token_mean, without_timing
from support.patches import assert_three_ways, switched

IDS = ["transformers-unlabelled-steps", "transformers-unlabelled-eval"]
SAMPLES = st.sampled_from([UNLABELLED, UNLABELLED, 0, 1, 2])
few = settings(max_examples=10, phases=[Phase.explicit, Phase.generate])


def trained(samples, trainer_class=None, **options):
    trainer = tiny_llama.trainer(samples, trainer_class, **options)
    output = trainer.train()
    *logs, last = trainer.state.log_history
    assert repr(output.training_loss) == repr(last["train_loss"])
    return [each.get("loss") for each in logs], output.training_loss


def evaluated(samples, trainer_class=None, **options):
    return tiny_llama.trainer([], trainer_class, **options).evaluate(rows(samples))["eval_loss"]


def or_none(value):
    return None if math.isnan(value) else value


@pytest.mark.parametrize("patch_id", IDS)
def test_three_ways(patch_id):
    assert_three_ways(patch_id, affected=True)


@few
@given(
    samples=st.lists(SAMPLES, min_size=8, max_size=8),
    size=st.integers(1, 2),
    accumulation=st.integers(1, 2),
    every=st.integers(1, 3),
    nan_filter=st.booleans(),
)
@example(samples=[UNLABELLED] * 8, size=1, accumulation=2, every=2, nan_filter=True)
def test_the_logged_loss_is_the_mean_of_the_labelled_steps(
    samples, size, accumulation, every, nan_filter
):
    logged, overall = trained(
        samples,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=accumulation,
        logging_steps=every,
        logging_nan_inf_filter=nan_filter,
    )
    steps = [token_mean(step) for step in chunks(samples, size * accumulation)]
    assert logged == close_to([mean(each) for each in chunks(steps, every) if len(each) == every])
    assert or_none(overall) == close_to(mean(steps))


@few
@given(
    samples=st.lists(SAMPLES, min_size=6, max_size=6),
    size=st.integers(1, 2),
    nan_filter=st.booleans(),
    concatenate=st.booleans(),
)
@example(samples=[UNLABELLED] * 6, size=1, nan_filter=True, concatenate=True)
def test_eval_loss_is_the_mean_of_the_labelled_batches(samples, size, nan_filter, concatenate):
    loss = evaluated(
        samples,
        per_device_eval_batch_size=size,
        logging_nan_inf_filter=nan_filter,
        eval_do_concat_batches=concatenate,
    )
    assert or_none(loss) == close_to(mean(map(token_mean, chunks(samples, size))))


class MeanOfEachBatch(transformers.Trainer):
    """Averages each batch by itself, as encoder models do."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.model_accepts_loss_kwargs = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


def test_two_ranks_with_absent_batches_anywhere():
    shuffled = [random.Random(seed).sample([0, 1, 2, *[UNLABELLED] * 5], 8) for seed in range(3)]
    cases = [[0, UNLABELLED, 1, UNLABELLED], *shuffled]

    def rank(_):
        options = {"logging_steps": 2, "ddp_backend": "gloo"}
        return [
            (
                trained(samples, MeanOfEachBatch, **options)[0],
                # The last batch is filled up with a repeat of the first sample.
                evaluated(samples[:-1], MeanOfEachBatch, ddp_backend="gloo"),
            )
            for samples in cases
        ]

    first, second = results_of(run_ranks(rank))
    assert repr(first) == repr(second)
    for samples, (logged, eval_loss) in zip(cases, first, strict=True):
        losses = [token_mean([sample]) for sample in samples]
        assert logged == close_to([mean(each) for each in chunks(losses, 4)])
        assert eval_loss == close_to(mean(losses[:-1]))


def test_a_rank_without_labels_counts_when_tokens_are_averaged_across_ranks():
    if not hasattr(transformers.Trainer, "_get_num_items_in_batch"):
        pytest.skip("this release averages on each rank")
    samples = [0, UNLABELLED, UNLABELLED, UNLABELLED, 1, 2]

    def rank(_):
        options = {"average_tokens_across_devices": True, "ddp_backend": "gloo"}
        with switched(off=IDS):
            unpatched = evaluated([0, UNLABELLED, 1, 2], **options)
        (logged,), _ = trained(samples, logging_steps=3, **options)
        return logged, evaluated(samples, **options), unpatched

    for logged, eval_loss, unpatched in results_of(run_ranks(rank)):
        assert logged == close_to(mean(map(token_mean, chunks(samples, 2))))
        assert eval_loss == unpatched


def whole_run(samples, trainer_class=None, **options):
    trainer = tiny_llama.trainer(
        samples, trainer_class, learning_rate=0.01, logging_steps=2, **options
    )
    with Waits() as waits:
        trainer.train()
    trainer.evaluate(rows(samples))
    assert "prediction_step" not in vars(trainer)
    weights = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist()
    return repr(without_timing(trainer.state.log_history)), weights, waits.syncs, waits.collectives


def test_a_healthy_run_is_bit_identical_and_gains_no_collective_and_no_sync_in_a_step():
    def rank(_):
        with switched(off=IDS):
            unpatched = whole_run(range(12), ddp_backend="gloo")
        return unpatched, whole_run(range(12), ddp_backend="gloo")

    for (history, weights, syncs, collectives), patched in results_of(run_ranks(rank)):
        assert collectives
        assert patched == (history, weights, syncs, collectives)


def test_unlabelled_steps_train_as_before():
    samples = [0, UNLABELLED, UNLABELLED, 1]
    with switched(off=IDS):
        history, weights, *_ = whole_run(samples)
    assert whole_run(samples)[0] != history
    assert whole_run(samples)[1] == weights


class NanOnSample1(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        is_bad = inputs["input_ids"].tolist() == [rows([1])[0]["input_ids"]]
        loss = outputs.loss + (math.nan if is_bad else 0)
        return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize("nan_filter", [True, False])
def test_a_real_nan_is_treated_as_without_the_patches(nan_filter):
    options = {"trainer_class": NanOnSample1, "logging_nan_inf_filter": nan_filter}
    with switched(off=IDS):
        logged, eval_loss = (
            trained([0, 1], logging_steps=2, **options),
            evaluated([0, 1], **options),
        )
    assert repr(trained([0, 1], logging_steps=2, **options)) == repr(logged)
    assert math.isnan(logged[0][0]) != nan_filter
    assert or_none(evaluated([0, UNLABELLED, 1], **options)) == close_to(or_none(eval_loss))


class NeedsNoLabels(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["input_ids"])
        loss = outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


class LogsByItself(transformers.Trainer):
    def _maybe_log_save_evaluate(self, tr_loss, *args, **kwargs):
        self.log({"sum": tr_loss.item()})


@pytest.mark.parametrize("trainer_class", [NeedsNoLabels, LogsByItself])
def test_a_subclass_with_its_own_loss_or_logging_logs_as_before(trainer_class):
    def logged():
        trainer = tiny_llama.trainer([0, UNLABELLED], trainer_class)
        trainer.train()
        return without_timing(trainer.state.log_history)

    with switched(off=IDS):
        expected = logged()
    assert logged() == expected


def test_a_subclass_may_read_its_logs_again_after_a_step_without_labels():
    seen = []

    class ReadsAgain(transformers.Trainer):
        def log(self, logs, *args, **kwargs):
            super().log(logs, *args, **kwargs)
            if "learning_rate" in logs:
                seen.append((logs["epoch"], "loss" in logs))

    trainer = tiny_llama.trainer([0, UNLABELLED], ReadsAgain, logging_steps=1)
    trainer.train()
    assert seen == [(0.5, True), (1, True)]
    assert "loss" not in trainer.state.log_history[1]


class DoesNotDetach(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs)
        self.accelerator.backward(loss)
        return loss


class RoundsItsLogs(transformers.Trainer):
    def log(self, logs, *args):
        logs.update({name: round(value, 1) for name, value in logs.items()})
        super().log(logs, *args)


class HasSparseLabels(NeedsNoLabels):
    def training_step(self, model, inputs, *args):
        return super().training_step(
            model, inputs | {"labels": inputs["labels"].to_sparse()}, *args
        )


@pytest.mark.parametrize(
    ("trainer_class", "dtype"),
    [
        (DoesNotDetach, torch.float32),
        (RoundsItsLogs, torch.float32),
        (HasSparseLabels, torch.float32),
        (transformers.Trainer, torch.bfloat16),
    ],
)
def test_an_unusual_healthy_run_gives_the_same_losses(trainer_class, dtype):
    def losses():
        trainer = tiny_llama.trainer([0, 1], trainer_class)
        return trainer.train().training_loss, without_timing(trainer.state.log_history)

    torch.set_default_dtype(dtype)
    try:
        with switched(off=IDS):
            expected = losses()
        assert losses() == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_flag_is_on_the_device_of_the_loss():
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        batch = BatchLoss({"labels": torch.zeros(2, dtype=torch.long, device="meta")})
        assert batch.is_absent(torch.zeros(())).device.type == "cpu"


def test_predictions_and_a_loss_from_compute_metrics_stay_as_they_are():
    def predicted(compute_metrics):
        trainer = tiny_llama.trainer([], include_for_metrics=["loss"])
        trainer.compute_metrics = compute_metrics
        return trainer.predict(rows([0, UNLABELLED]))

    output = predicted(lambda prediction: {"losses": len(prediction.losses)})
    assert output.metrics["test_loss"] == close_to(token_mean([0]))
    assert output.metrics["test_losses"] == len(output.predictions) == 2
    assert predicted(lambda _: {"loss": 7.0}).metrics["test_loss"] == 7


def test_a_resumed_run_counts_from_its_checkpoint():
    samples = [UNLABELLED, 0, 1, UNLABELLED]
    trained(samples, save_strategy="steps", save_steps=2, save_only_model=True)
    trainer = tiny_llama.trainer(samples, logging_steps=2)
    trainer.train("output/checkpoint-2")
    assert [logs.get("loss") for logs in trainer.state.log_history[:2]] == close_to(
        [None, token_mean([0])]
    )
    assert mean(logs.get("loss") for logs in trainer.state.log_history[2:]) == close_to(
        token_mean([1])
    )
