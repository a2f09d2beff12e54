"""TRL's evaluation metrics count each row once, on real Gloo ranks."""

import random

import datasets
import pytest
import torch
import transformers
import trl

from shimkit._rigs import tiny_llama, trl_trainers
from support.padding import on_ranks, same_with_and_without
from support.patches import assert_three_ways, switched
from support.trl_trainers import ENDLESS, preference

# Imported before the fork.
DPOTrainer, RewardTrainer, SFTTrainer = trl.DPOTrainer, trl.RewardTrainer, trl.SFTTrainer
Scorer = transformers.LlamaForSequenceClassification
NOT_OVER_ROWS = ("runtime", "per_second", "time", "num_tokens", "min_reward", "max_reward")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def logged(trainer):
    trainer.evaluate()
    log = trainer.state.log_history[0]
    return {k: v for k, v in log.items() if k.startswith("eval_") and not k.endswith(NOT_OVER_ROWS)}


def sft(rows, **options):
    """Its means are over tokens, so each row has as many labels."""
    return trl_trainers.sft(range(0, 3 * rows, 3), ddp_backend="gloo", **options)


def dpo(rows, **options):
    prompts = rows if isinstance(rows, list) else range(2, 2 + rows)
    return preference("DPO", prompts, ddp_backend="gloo", **options)


def reward(rows, **options):
    config = tiny_llama.model().config
    config.num_labels = 1
    pairs = [{"chosen": f"{2 + n} 3", "rejected": f"4 {2 + n}"} for n in range(rows)]
    table = datasets.Dataset.from_list(pairs)
    arguments = trl.RewardConfig(**tiny_llama.options(ddp_backend="gloo", **options))
    torch.manual_seed(0)
    trainer = RewardTrainer(
        Scorer(config),
        arguments,
        train_dataset=table,
        eval_dataset=table,
        processing_class=trl_trainers.tokenizer(),
    )
    return tiny_llama.in_order(trainer)


def test_three_ways():
    assert_three_ways("trl-padded-metrics", affected=True)


def test_any_number_of_ranks_gives_the_metrics_of_one_process():
    """One process weighs a short batch as a full one, so the batch size divides the rows."""
    rng = random.Random(0)
    cases = [
        (kind, batches * size, size)
        for kind in (sft, dpo, reward)
        for batches, size in [(1, 2), (6, 1), (5, 2), (rng.randint(2, 4), rng.randint(1, 3))]
    ]

    def evaluate(chosen):
        return [logged(kind(n, per_device_eval_batch_size=size)) for kind, n, size in chosen]

    whole = cases[1::4]
    with switched(off=["all"]):
        (alone,) = on_ranks(lambda _: evaluate(cases), 1)
        unpadded = on_ranks(lambda _: evaluate(whole))[0]
    for ranks in (1, 2, 3):
        results = on_ranks(lambda _: evaluate(cases), ranks)[0]
        assert results == [pytest.approx(each, abs=1e-5) for each in alone]
        assert ranks != 2 or results[1::4] == unpadded


@pytest.mark.parametrize("ranks", [2, 3])
def test_two_rows_that_fill_batches_of_three_count_equally(ranks):
    def evaluate(_):
        logs = [logged(kind(2, per_device_eval_batch_size=3)) for kind in (sft, reward)]
        return [{k: v for k, v in log.items() if k != "eval_loss"} for log in logs]

    (alone,) = on_ranks(evaluate, 1)
    assert on_ranks(evaluate, ranks)[0] == [pytest.approx(each, abs=1e-5) for each in alone]


def test_kto_leaves_out_a_rank_of_nothing_but_padding():
    def evaluate(_):
        sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
        log = logged(preference("KTO", range(2, 8), ddp_backend="gloo", **sizes))
        return [log.get("eval_logps/chosen"), log.get("eval_logps/rejected")]  # On rank 0, in 0.24.

    with switched(off=["all"]):
        (alone,), unpatched = on_ranks(evaluate, 1), on_ranks(evaluate)[0]
    assert None not in alone
    assert unpatched != pytest.approx(alone)
    assert on_ranks(evaluate)[0] == pytest.approx(alone)


def test_a_batch_of_real_masked_and_repeated_rows():
    def rewards(prompts, size):
        metrics = logged(dpo(prompts, per_device_eval_batch_size=size))
        return {name: value for name, value in metrics.items() if "rewards/" in name}

    def rank(_):
        return rewards([2, 3, 4, 5, 6], 2), rewards([2, ENDLESS, 3], 2)

    (alone,) = on_ranks(lambda _: (rewards([2, 3, 4, 5, 6], 1), rewards([2, 3], 1)), 1)
    assert on_ranks(rank)[0] == tuple(pytest.approx(each, abs=1e-5) for each in alone)


def test_a_subclasses_own_gathers_and_sums_stay_as_they_are():
    class Counting(SFTTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            rows = self.accelerator.gather(inputs["input_ids"]).view(2, -1, tiny_llama.LENGTH)
            self._metrics["eval"]["tokens"].append(float(rows.sum()))
            return super().compute_loss(model, inputs, *args, **kwargs)

    same_with_and_without(lambda _: logged(sft(3, trainer_class=Counting))["eval_tokens"])
