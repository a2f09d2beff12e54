"""Padding changes nothing in any loss callback, and real micro-batches notice nothing."""

import math
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import strategies as st
from verl.trainer.ppo import core_algos
from verl.utils import metric
from verl.utils.py_functional import append_to_dict

from shimkit._rigs import verl_samples
from shimkit._rigs.verl_samples import NO_RESPONSE, PADDING
from shimkit.patches.verl._absent import is_absent
from support.absent_losses import Waits
from support.patches import switched
from support.verl_losses import (
    AGGREGATIONS,
    DISTILLATION,
    HAS_DISTILLATION,
    LAYOUTS,
    PLAIN,
    Loss,
    all_nan,
    close_to,
    counts_of,
)

ONE_OF_EACH = [*PLAIN, *(loss for loss in DISTILLATION[::9])]


@pytest.mark.parametrize("nested", LAYOUTS if HAS_DISTILLATION else [])
def test_unpatched_distillation_aborts_on_padding_in_every_mode(nested):
    with switched(off=["verl-distillation-padding"]):
        for loss in DISTILLATION:
            with pytest.raises(RuntimeError, match="min"):
                loss.accumulate([[PADDING]], nested)


@pytest.mark.parametrize("nested", LAYOUTS)
@pytest.mark.parametrize("loss", DISTILLATION, ids=repr)
def test_distillation_trains_through_padding_in_every_mode(loss, nested):
    total, gradient, metrics = loss.accumulate([[PADDING]], nested)
    assert total == 0
    assert not any(gradient)
    assert metrics["distillation/loss"] == 0
    assert all_nan(value for key, value in metrics.items() if key.endswith(("_min", "_max")))


@pytest.mark.parametrize("loss", PLAIN, ids=repr)
def test_a_mini_batch_of_only_padding_has_zero_loss_and_no_means(loss):
    total, gradient, metrics = loss.accumulate([[PADDING, PADDING], [PADDING]])
    assert total == 0
    assert not any(gradient)
    assert all(math.isnan(value) for key, value in metrics.items() if "loss" not in key)


# dro needs settings of its own.
@pytest.mark.parametrize("mode", sorted(set(core_algos.POLICY_LOSS_REGISTRY) - {"dro"}))
def test_a_padding_micro_batch_changes_no_policy_loss(mode):
    real, padded = (Loss("ppo", mode).accumulate(each) for each in ([[0]], [[0], [PADDING]]))
    assert padded == real


@pytest.mark.parametrize("nested", LAYOUTS)
@pytest.mark.parametrize("loss", [*PLAIN[-4:-1], *DISTILLATION[:2], *DISTILLATION[-2:]], ids=repr)
def test_responses_of_length_zero_change_nothing(loss, nested):
    assert loss.accumulate([[0], [NO_RESPONSE] * 2], nested) == loss.accumulate([[0]], nested)


@pytest.mark.parametrize("loss_type", ["ppo_clip", "reinforce"])
def test_a_micro_batch_that_rejection_sampling_masks_is_absent_from_ppo_kl(loss_type):
    options = {"rollout_rs": "seq_mean_k1", "rollout_rs_threshold": "0.1_10"}
    loss = Loss("ppo", "bypass_mode", options=options | {"loss_type": loss_type})

    def reduced(*shifts):
        callback, metrics = loss.callback(), {}
        for shift in shifts:
            inputs = loss.inputs(verl_samples.weights(), callback, [0])
            inputs["data"]["old_log_probs"].sub_(shift)
            append_to_dict(metrics, callback(**inputs)[1])
        return metric.reduce_metrics(metrics)

    with switched(off=["all"]):
        kept, diluted = reduced(0), reduced(0, 9)
    assert diluted["actor/ppo_kl"] == kept["actor/ppo_kl"] / 2 != 0
    assert reduced(0, 9)["actor/ppo_kl"] == kept["actor/ppo_kl"]
    assert reduced(0, 9)["rollout_corr/rollout_rs_seq_masked_fraction"] == 0.5


def test_no_placeholder_is_made_for_a_reduction_that_cannot_read_it():
    with switched(off=["all"]):
        expected = Loss("ppo").accumulate([[0], [PADDING]])
    with switched(off=["verl-metric-aggregation"]):
        assert Loss("ppo").accumulate([[0], [PADDING]]) == expected


@st.composite
def real_and_padded(draw):
    real = draw(
        st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=2), min_size=1, max_size=2)
    )
    padded = [list(samples) for samples in real]
    for samples in padded:
        for _ in range(draw(st.integers(0, 2))):
            samples.insert(draw(st.integers(0, len(samples))), PADDING)
    for _ in range(draw(st.integers(0, 2))):
        padded.insert(draw(st.integers(0, len(padded))), [PADDING] * draw(st.integers(1, 2)))
    return real, padded


@pytest.mark.parametrize("loss", ONE_OF_EACH, ids=repr)
def test_padding_anywhere_changes_no_gradient_or_metric(loss, unpatched_examples):
    cases = st.tuples(real_and_padded(), st.sampled_from(LAYOUTS))
    examples = unpatched_examples(cases, lambda case: loss.accumulate(case[0][0], case[1]), count=6)
    for ((real, padded), nested), expected in examples:
        assert loss.accumulate(real, nested) == expected, (real, nested)
        for found, wanted in zip(loss.accumulate(padded, nested), expected, strict=True):
            assert found == close_to(wanted), (padded, nested)


@pytest.mark.parametrize("advantages", [1, 0])
def test_a_real_micro_batch_gains_no_sync(advantages):
    def syncs(loss):
        callback = loss.callback()
        inputs = loss.inputs(verl_samples.weights(), callback, [0, 1])
        inputs["data"]["advantages"].mul_(advantages)
        with Waits() as counted:
            callback(**inputs)
        return loss, counted.syncs

    with switched(off=["all"]):
        unpatched = list(map(syncs, ONE_OF_EACH))
    assert list(map(syncs, ONE_OF_EACH)) == unpatched


def test_a_real_nan_still_shows():
    callback = Loss("ppo").callback()
    inputs = Loss("ppo").inputs(verl_samples.weights(), callback, [0, PADDING])
    inputs["data"]["old_log_probs"][0, 0] = math.nan
    loss, metrics = callback(**inputs)
    (kl,) = metrics["actor/ppo_kl"].values
    assert math.isnan(loss.item())
    assert math.isnan(kl)
    assert not is_absent(kl)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_agg_loss_counts_for_itself_as_before(aggregation):
    values, mask = torch.arange(6.0).reshape(2, 3) / 7, torch.tensor([[0.25, 0, 0], [0, 0, 0]])
    with switched(off=["all"]):
        expected = core_algos.agg_loss(values, mask, aggregation)
    assert torch.equal(core_algos.agg_loss(values, mask, aggregation), expected)
    assert core_algos.agg_loss(values, mask * 0, aggregation) == 0


@pytest.mark.parametrize("loss", DISTILLATION[:1], ids=repr)
def test_a_padding_mini_batch_leaves_no_counts_for_the_next(loss):
    def after(earlier):
        model, callback = verl_samples.weights(), loss.callback(counts_of([0, 1]))
        for samples in [*earlier, [2]]:
            result, _ = callback(**loss.inputs(model, callback, samples))
        return result.item()

    assert after([[PADDING]]) == after([])


@pytest.mark.parametrize("loss", DISTILLATION[:1], ids=repr)
def test_other_errors_are_not_swallowed(loss):
    callback = loss.callback()
    inputs = loss.inputs(verl_samples.weights(), callback, [PADDING])
    del inputs["model_output"]["student_mass"]
    with pytest.raises(KeyError, match="student_mass"):
        callback(**inputs)


@pytest.mark.parametrize("loss", ONE_OF_EACH, ids=repr)
def test_callbacks_pickle_by_the_names_that_verl_gave_them(loss):
    function = loss.callback().func
    assert b"shimkit" not in pickle.dumps(function)
    assert pickle.loads(pickle.dumps(function)) is function


def test_a_late_import_covers_names_and_partials_bound_before_it(monkeypatch):
    name = "verl.trainer.distillation.distillation_ppo_loss" if HAS_DISTILLATION else "-"
    script = f"""
import functools, pickle, pydoc
from verl.utils.metric import reduce_metrics as reduce
from verl.workers import engine_workers
held = functools.partial(pydoc.locate({name!r}) or engine_workers.ppo_loss, config=None)
before = [held.func]
import shimkit
assert held.func.__wrapped__ is before[0]
assert engine_workers.ppo_loss.__wrapped__
assert pickle.loads(pickle.dumps(held)).func is held.func
print(reduce({{"a": [[1.0, 2.0], []]}})["a"])
"""
    monkeypatch.delenv("SHIMKIT_ACTIVE")
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.stdout.split()[-1:] == ["1.5"], finished.stderr
