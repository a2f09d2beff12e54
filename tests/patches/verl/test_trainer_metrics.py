"""The metrics that verl's trainer works out from a whole batch."""

import math

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from verl.trainer.ppo import core_algos, metric_utils, ray_trainer, rollout_corr_helper
from verl.utils.debug import metrics as debug

from shimkit._rigs.verl_samples import PADDING, PROMPT, proto
from support.patches import switched
from support.verl_losses import CORRECTIONS, HAS_DISTILLATION, all_nan, close_to


def log_probs(batch):
    return [batch.batch[key] for key in ("old_log_probs", "rollout_log_probs", "response_mask")]


def correction(options):
    def metrics(batch):
        return rollout_corr_helper.compute_rollout_correction_and_add_to_batch(batch, options)[1]

    return metrics


OF_TOKENS = {
    "off-policy": lambda batch: rollout_corr_helper.compute_offpolicy_metrics(*log_probs(batch)),
    "variance": lambda batch: metric_utils.compute_variance_proxy_metrics(batch, 0.1),
    **{f"correction-{index}": correction(each) for index, each in enumerate(CORRECTIONS)},
}
MIXED = st.lists(st.integers(PADDING, 3), min_size=1, max_size=6).filter(lambda s: max(s) >= 0)


def real(samples):
    return [sample for sample in samples if sample != PADDING]


@pytest.mark.parametrize("name", [*OF_TOKENS, "debug"])
def test_padding_rows_anywhere_change_nothing(name, unpatched_examples):
    function = OF_TOKENS.get(name, lambda batch: debug.calculate_debug_metrics(batch))
    examples = unpatched_examples(MIXED, lambda rows: function(proto(real(rows))), count=15)
    for samples, expected in examples:
        assert expected
        assert function(proto(real(samples))) == expected, samples
        assert function(proto(samples)) == close_to(expected), samples


@pytest.mark.parametrize("name", OF_TOKENS)
def test_only_padding_gives_the_usual_keys_and_no_values(name):
    metrics = OF_TOKENS[name](proto([PADDING]))
    assert metrics.keys() == OF_TOKENS[name](proto([0])).keys()
    assert all_nan(metrics.values())


def test_masked_rows_leave_the_weights_and_the_mask_alone():
    def corrected():
        return rollout_corr_helper.compute_rollout_correction_and_rejection_mask(
            *log_probs(proto([0, PADDING, 1])), "token", 2.0, True
        )

    with switched(off=["all"]):
        weights, mask, _ = corrected()
    assert (corrected()[0].batch == weights.batch).all()
    assert torch.equal(corrected()[1], mask)


def penalised(samples):
    controller = core_algos.AdaptiveKLController(0.1, target_kl=0.3, horizon=10)
    batch, metrics = ray_trainer.apply_kl_penalty(proto(samples), controller, kl_penalty="abs")
    return controller.value, metrics, batch.batch["token_level_rewards"].tolist()


def test_padding_rows_move_neither_the_kl_coefficient_nor_a_reward(unpatched_examples):
    def wanted(samples):
        return *penalised(real(samples))[:2], penalised(samples)[2]

    for samples, (coefficient, metrics, rewards) in unpatched_examples(MIXED, wanted, count=15):
        assert coefficient != 0.1
        assert penalised(samples) == (coefficient, metrics, rewards), samples


def test_only_padding_leaves_the_kl_coefficient_as_it_was():
    coefficient, metrics, _ = penalised([PADDING])
    assert coefficient == metrics["actor/reward_kl_penalty_coeff"] == 0.1
    assert math.isnan(metrics["actor/reward_kl_penalty"])


def test_a_wholly_masked_real_row_keeps_its_score_and_adds_no_token():
    batch = proto([0, 1])
    scores = metric_utils.compute_data_metrics(batch)["critic/score/mean"]
    batch.batch["response_mask"][1] = 0
    masked, alone = (metric_utils.compute_data_metrics(each) for each in (batch, proto([0])))
    assert masked["critic/score/mean"] == scores != alone["critic/score/mean"]
    assert masked["critic/advantages/mean"] == alone["critic/advantages/mean"]


def aborted(samples, rows=slice(None)):
    batch = proto(samples)
    batch.batch["attention_mask"][rows, PROMPT:] = 0
    return batch


def test_data_metrics_of_no_rows():
    batch = proto([0])
    batch.non_tensor_batch["__num_turns__"] = np.ones(1)
    metrics = metric_utils.compute_data_metrics(batch[:0])
    assert metrics.keys() == metric_utils.compute_data_metrics(batch).keys()
    assert all_nan(metrics.values())


def test_data_metrics_when_all_is_masked_or_aborted():
    masked = metric_utils.compute_data_metrics(proto([PADDING]))
    assert all_nan(v for k, v in masked.items() if k.split("/")[1] in ("advantages", "values"))
    assert masked["critic/score/max"] == proto([PADDING]).batch["token_level_scores"].sum()
    metrics = metric_utils.compute_data_metrics(aborted([PADDING] * 2))
    assert all_nan(v for k, v in metrics.items() if k.startswith("critic/") or "non_aborted" in k)
    assert metrics["response/aborted_ratio"] == 1
    assert metrics["response_length/max"] == 0
    assert metrics["prompt_length/mean"] == PROMPT


def test_rows_without_a_response_change_no_score_or_pace(unpatched_examples):
    def measured(batch):
        data = metric_utils.compute_data_metrics(batch)
        pace = metric_utils.compute_timing_metrics(batch, {"gen": 1.0})
        return {key: value for key, value in data.items() if key.startswith("critic/")} | pace

    examples = unpatched_examples(MIXED, lambda rows: measured(proto(real(rows))), count=15)
    for samples, expected in examples:
        found = measured(aborted(samples, [sample == PADDING for sample in samples]))
        assert found == close_to(expected), samples


def test_timing_without_responses_keeps_the_other_sections():
    assert metric_utils.compute_timing_metrics(
        aborted([0]), {"gen": 1.0, "ref": 1.0, "x": 3.0}
    ) == {
        "timing_s/gen": 1.0,
        "timing_s/ref": 1.0,
        "timing_s/x": 3.0,
        "timing_per_token_ms/gen": 0.0,
        "timing_per_token_ms/ref": 1000 / PROMPT,
    }


def test_debug_metrics_of_only_padding():
    metrics = debug.calculate_debug_metrics(proto([PADDING]))
    assert metrics.pop("training/rollout_probs_diff_valid") == 0
    assert all_nan(metrics.values())


def test_validation_skips_none(unpatched_examples):
    def summary(rows):
        uids, scores = [uid for uid, _ in rows], [score for _, score in rows]
        return metric_utils.process_validation_metrics("d" * len(rows), uids, {"score": scores})

    def without_gaps(rows):
        return summary([row for row in rows if row[1] is not None])

    row = st.tuples(st.sampled_from("ab"), st.sampled_from([None, 0.0, 1.0]))
    for rows, expected in unpatched_examples(st.lists(row, max_size=5), without_gaps, count=10):
        assert summary(rows) == expected, rows


def test_validation_votes_only_among_prompts_without_gaps():
    infos = {"score": [1.0, 1.0, 0.0, 0.0, None], "pred": list("xxyyy"), "nan": [math.nan] * 5}
    found = metric_utils.process_validation_metrics("ddddd", "aabbb", infos)["d"]
    assert found["score"]["mean@2"] == 0.5
    assert found["score"]["maj@2/mean"] == 1
    assert math.isnan(found["nan"]["mean@2"])
    assert "pred" not in found


@pytest.mark.parametrize("has_teacher", [True, False] if HAS_DISTILLATION else [])
def test_the_padding_sample_has_teacher_rows_of_its_own(has_teacher):
    from verl.trainer.ppo import padding_utils

    source = proto([0]).batch[0]
    source = source if has_teacher else source.exclude("teacher_ids", "teacher_logprobs")
    sample, _ = padding_utils.construct_minimal_padding_template(source, {}, 7)
    assert ("teacher_ids" in sample) == has_teacher
    if has_teacher:
        length = len(sample["input_ids"])
        assert sample["teacher_ids"].tolist() == [[7, 7, 7]] * length
        assert sample["teacher_logprobs"].tolist() == [[0, 0, 0]] * length
