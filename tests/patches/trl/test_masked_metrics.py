"""Masked rows, micro-batches and ranks, through TRL's real trainers and on real Gloo ranks.

Each case is a seeded shuffle of real and absent samples. The expected values are worked out from
the model's tables, on the real samples alone.
"""

import json
import math
import pickle
import random

import pytest
import torch
import trl

from shimkit._rigs import trl_trainers
from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._rigs.tiny_llama import EOS, UNLABELLED
from support.absent_losses import Waits, chunks, close_to, mean, token_mean, without_timing
from support.patches import assert_three_ways, switched
from support.trl_trainers import (
    ENDLESS,
    RELEASE,
    contexts,
    entropy_after,
    log_probs,
    log_ratio_after,
    online,
    preference,
)

ID = "trl-masked-metrics"
PREFERENCE = ["DPO", "KTO"] if RELEASE >= (1, 8) else ["DPO"]
# Imported once, before any rank is forked.
TRAINERS = {name: getattr(trl, f"{name}Trainer") for name in ["SFT", "GRPO", "RLOO", *PREFERENCE]}
SEEDS = range(3)


def shuffled(seed, real, absent):
    return random.Random(seed).sample([*real, *[absent] * (8 - len(real))], 8)


def on_ranks(function, count):
    """Return what each rank gives for each seed."""
    if count == 1:
        return [[function(seed)] for seed in SEEDS]
    by_rank = results_of(run_ranks(lambda _: [function(s, ddp_backend="gloo") for s in SEEDS]))
    return list(zip(*by_rank, strict=True))


def train_and_evaluate(trainer):
    """Return the one log of the whole pass, and that of an evaluation without its prefix."""
    trainer.train()
    trainer.evaluate()
    trained, *_, evaluated = trainer.state.log_history
    return trained, {key.removeprefix("eval_"): value for key, value in evaluated.items()}


def sizes(size):
    return {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}


def assert_logged(logs, expected):
    assert {key: logs.get(key) for key in expected} == close_to(expected)


def test_three_ways():
    assert_three_ways(ID, affected=True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_sft(ranks):
    def run(seed, **options):
        samples, size, accumulation = (
            shuffled(seed, [0, 4, 5], UNLABELLED),
            1 + seed % 2,
            1 + seed // 2,
        )
        options |= {"gradient_accumulation_steps": accumulation, "logging_strategy": "epoch"}
        trainer = trl_trainers.sft(samples, **sizes(size), **options)
        return samples, size, accumulation, *train_and_evaluate(trainer)

    for results in on_ranks(run, ranks):
        for samples, size, accumulation, trained, evaluated in results:
            batches = chunks(samples, size * ranks)
            expected = {"mean_token_accuracy": mean(token_mean(each, "hits") for each in batches)}
            if RELEASE >= (1, 5):  # Before, the entropy is over the prompts too.
                expected["entropy"] = mean(token_mean(each, "entropies") for each in batches)
            steps = chunks(samples, size * ranks * accumulation)
            assert_logged(trained, expected | {"loss": mean(map(token_mean, steps))})
            assert_logged(evaluated, expected)
            # TRL's own prediction step averages on each rank, and that of transformers across them.
            is_own = "prediction_step" in vars(trl.SFTTrainer)
            losses = map(token_mean, chunks(samples, size) if is_own else batches)
            assert evaluated["loss"] == close_to(mean(losses))


def test_sft_with_a_last_batch_that_repeats_samples_to_fill_the_ranks():
    def rank(_):
        def entropy(samples):
            trainer = trl_trainers.sft(samples, ddp_backend="gloo")
            trainer.evaluate()
            return trainer.state.log_history[0]["eval_entropy"]

        return entropy([0, 1]), entropy([0, 1, UNLABELLED])

    for real, padded in results_of(run_ranks(rank)):
        assert padded == real


def recording(name):
    """Keeps the prompts and advantages of each micro-batch, and makes every real token clip."""

    class Recording(TRAINERS[name]):
        def _prepare_inputs(self, batch):
            inputs = dict(super()._prepare_inputs(batch))
            mask, rewarded = inputs["completion_mask"], inputs["advantages"] > 0
            shift = torch.where(rewarded, -9.0, 9.0)[:, None] * mask
            if name == "RLOO":
                inputs["old_logps"] = inputs["old_logps"] + shift.sum(1).clamp(-9, 9)
            else:
                inputs["old_per_token_logps"] = shift
            rows = zip(inputs["prompt_ids"][:, -1].tolist(), rewarded.tolist(), strict=True)
            self.seen[self.model.training].append(list(rows))
            return inputs

    return Recording


def token_mean_of(function, by_rank):
    """Return one micro-batch's mean of `function(word, is_rewarded)`, as the release takes it."""
    values = [[function(w, r) for prompt, r in rows for w in contexts(prompt)] for rows in by_rank]
    return mean(map(mean, values)) if RELEASE < (1, 9) else mean(v for vs in values for v in vs)


def kl_after(word, _):
    return math.exp(-log_ratio_after(word)) + log_ratio_after(word) - 1


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_online_trainers(name, ranks):
    def run(seed, **options):
        options |= {"gradient_accumulation_steps": 1 + seed % 2, "logging_strategy": "epoch"}
        if name == "GRPO":
            options["importance_sampling_level"] = "sequence" if seed == 1 else "token"
            if hasattr(trl.GRPOConfig, "use_bias_correction_kl"):
                options["use_bias_correction_kl"] = False
        trainer = online(name, shuffled(seed, [2, 4, 5], ENDLESS), recording(name), **options)
        trainer.seen = {True: [], False: []}
        return seed, train_and_evaluate(trainer), trainer.seen

    for results in on_ranks(run, ranks):
        seed, (trained, evaluated), _ = results[0]
        for is_training, logs in ((True, trained), (False, evaluated)):
            batches = list(zip(*(seen[is_training] for *_, seen in results), strict=True))

            def over_tokens(function, batches=batches):
                return mean(token_mean_of(function, each) for each in batches)

            expected = {"entropy": over_tokens(lambda word, _: entropy_after(word))}
            if name == "GRPO":
                expected["kl"] = over_tokens(kl_after)
            elif not (is_training and seed % 2):  # RLOO's is taken over a whole generation.
                expected["kl"] = over_tokens(lambda word, _: log_ratio_after(word))
            if name == "RLOO" or seed == 1:
                real = [[r for rows in each for p, r in rows if p != ENDLESS] for each in batches]
                expected["clip_ratio/high_mean"] = mean(map(mean, real))
            else:
                expected["clip_ratio/high_mean"] = over_tokens(lambda _, is_rewarded: is_rewarded)
            assert_logged(logs, expected | {"clip_ratio/region_mean": 1})


def test_the_lowest_clip_ratio_is_that_of_a_real_rank():
    class AllClipLow(recording("GRPO")):
        def _prepare_inputs(self, batch):
            inputs = super()._prepare_inputs(batch)
            old = 9.0 * inputs["completion_mask"]
            return inputs | {"advantages": -torch.ones(2), "old_per_token_logps": old}

    def rank(_):
        options = {"importance_sampling_level": "sequence", "ddp_backend": "gloo"}
        trainer = online("GRPO", [4, ENDLESS], AllClipLow, **options)
        trainer.seen = {True: [], False: []}
        return [logs["clip_ratio/low_min"] for logs in train_and_evaluate(trainer)]

    assert results_of(run_ranks(rank)) == [[1, 1]] * 2


def test_a_subclass_may_drop_rows_on_some_ranks():
    class Filtering(trl.GRPOTrainer):
        def _prepare_inputs(self, batch):
            inputs, kept = super()._prepare_inputs(batch), 1 + self.accelerator.process_index
            return {k: v[:kept] if getattr(v, "ndim", 0) else v for k, v in inputs.items()}

        def _compute_loss(self, model, inputs):
            if RELEASE < (1, 9):
                return super()._compute_loss(model, inputs)
            return model(inputs["completion_ids"]).logits.mean()  # TRL's own gathers each row.

    def rank(_):
        trainer = online("GRPO", [4, 5], Filtering, ddp_backend="gloo")
        return trainer.train().training_loss

    with switched(off=[ID]):
        losses = results_of(run_ranks(rank))
    assert results_of(run_ranks(rank)) == losses


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_masked_steps_change_no_loss_of_grpo_and_log_nothing_of_tokens(loss_type):
    def run(prompts, **options):
        return train_and_evaluate(online("GRPO", prompts, loss_type=loss_type, **options))

    for padded, real in zip(run([ENDLESS, 4], logging_steps=2), run([4]), strict=True):
        assert padded["loss"] == close_to(real["loss"])
        assert real["loss"] > 0.01
    trained, evaluated = run([ENDLESS])
    assert not {"loss", "entropy", "kl", "clip_ratio/low_mean"} & trained.keys()
    assert trained["reward"] == evaluated["reward"] == 0.5
    assert math.isnan(evaluated["loss"])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", PREFERENCE)
def test_preference_trainers(name, ranks):
    def run(seed, **options):
        prompts, size = shuffled(seed, [3, 4, 5, 6], ENDLESS), 2 if name == "KTO" else 1 + seed % 2
        trainer = preference(name, prompts, logging_strategy="epoch", **sizes(size), **options)
        return prompts, size, train_and_evaluate(trainer)

    def log_prob(prompt, sharpness=1.0):  # Of the chosen completion.
        return float(log_probs(sharpness)[prompt, 2] + log_probs(sharpness)[2, EOS])

    for results in on_ranks(run, ranks):
        prompts, size, both = results[0]
        batches = chunks(prompts, size * ranks)
        chosen = [[p for p in each[:: 1 + (name == "KTO")] if p != ENDLESS] for each in batches]
        rewards = [[0.1 * (log_prob(p) - log_prob(p, 0.5)) for p in each] for each in chosen]
        expected = {
            "logps/chosen": mean(mean(map(log_prob, each)) for each in chosen),
            "rewards/chosen": mean(map(mean, rewards)),
        }
        if RELEASE >= (1, 5):
            later = [2] if name == "KTO" else [2, None, 3, 4]
            words = [
                [w or p for p in each if p != ENDLESS for w in [p, *later]] for each in batches
            ]
            expected["entropy"] = mean(mean(map(entropy_after, each)) for each in words)
        for logs in both:
            assert_logged(logs, expected)
            assert math.isfinite(logs["logits/chosen"])


def test_a_masked_pair_changes_no_loss_of_dpo():
    real = train_and_evaluate(preference("DPO", [4]))
    padded = train_and_evaluate(preference("DPO", [ENDLESS, 4], logging_steps=2))
    assert [logs["loss"] for logs in padded] == close_to([logs["loss"] for logs in real])


def whole_run(name, is_healthy):
    options = {"learning_rate": 0.001, "logging_steps": 2, **sizes(2)}
    prompts = [3, 4, 5, 6] if is_healthy else [3, ENDLESS, ENDLESS, ENDLESS]
    if name == "SFT":
        trainer = trl_trainers.sft([UNLABELLED if p == ENDLESS else p for p in prompts], **options)
    else:
        trainer = (preference if name in PREFERENCE else online)(name, prompts, **options)
    with Waits() as waits:
        trainer.train()
    trainer.evaluate()
    weights = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist()
    return json.dumps(without_timing(trainer.state.log_history)), repr(weights), waits.syncs


@pytest.mark.parametrize("name", TRAINERS)
def test_a_healthy_run_is_bit_identical_with_no_added_sync_and_no_weight_ever_changes(name):
    with switched(off=[ID, "transformers-unlabelled-*"]):
        healthy, (history, weights, _) = whole_run(name, True), whole_run(name, False)
    assert whole_run(name, True) == healthy
    mended_history, mended_weights, _ = whole_run(name, False)
    assert mended_history != history
    assert mended_weights == weights


def test_a_subclass_reads_its_metrics_and_keeps_a_loss_term_of_its_own():
    class Regularised(trl.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = super().compute_loss(model, inputs, False, num_items_in_batch)
            self._metrics["train"]["own"].append(self._metrics["train"]["mean_token_accuracy"][-1])
            assert b"shimkit" not in pickle.dumps(self._metrics)
            return loss.nan_to_num() + 1

    trainer = trl_trainers.sft([0, UNLABELLED], Regularised, logging_steps=2)
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == close_to(1 + token_mean([0]) / 2)


def test_the_metric_that_picks_the_best_model_is_never_left_out():
    options = {"eval_strategy": "epoch", "metric_for_best_model": "mean_token_accuracy"}
    trainer = trl_trainers.sft([UNLABELLED], **options)
    trainer.train()
    assert trainer.state.best_metric == 0


@pytest.mark.parametrize("own", [None, {"term": [1.0]}, {"train": {"term": 1.0}}])
def test_a_subclass_may_store_metrics_in_its_own_shape(own):
    trainer = trl_trainers.sft([0])
    trainer._stored_metrics = own
    trainer.log({"term": 1.0})
    assert trainer.state.log_history[0]["term"] == 1
