"""Losses, batches and workers of a user's own give the same with the patches as without."""

import numpy as np
import pytest
import torch
from verl.trainer.ppo import core_algos, metric_utils, ray_trainer, rollout_corr_helper
from verl.utils import metric
from verl.workers.engine_workers import TrainingWorker

from shimkit._rigs import verl_samples
from shimkit._rigs.verl_samples import PADDING, proto
from shimkit._rigs.verl_sft import validation_losses
from shimkit._rigs.verl_worker import in_a_process_group, train
from support.patches import switched
from support.verl_losses import Loss, close_to


def same_with_and_without(function):
    with switched(off=["all"]):
        unpatched = function()
    assert repr(function()) == repr(unpatched)
    return unpatched


def test_a_policy_loss_that_calls_verls_on_a_part_of_the_tokens(monkeypatch):
    def by_sign(response_mask, **inputs):
        total = kl = 0
        for part in (inputs["advantages"] >= 0, inputs["advantages"] < 0):
            mask = response_mask * part
            loss, found = core_algos.compute_policy_loss_vanilla(response_mask=mask, **inputs)
            total, kl = total + loss / (1 + abs(found["actor/ppo_kl"])), kl + found["actor/ppo_kl"]
        return total, {"actor/ppo_kl": kl}

    monkeypatch.setitem(core_algos.POLICY_LOSS_REGISTRY, "by-sign", by_sign)
    _, gradient, _ = same_with_and_without(lambda: Loss("ppo", "by-sign").accumulate([[0, 1]]))
    assert any(gradient)


@pytest.fixture
def regularised(monkeypatch):
    """A loss with a term that needs no unmasked token."""

    def policy_loss(log_prob, **_):
        return log_prob.square().mean(), {}

    monkeypatch.setitem(core_algos.POLICY_LOSS_REGISTRY, "regularised", policy_loss)
    return Loss("ppo", "regularised")


def test_the_loss_that_a_masked_micro_batch_trains_on_is_logged(regularised):
    total, _, metrics = same_with_and_without(lambda: regularised.accumulate([[0], [PADDING]]))
    assert metrics["actor/pg_loss"] == close_to(total)


def test_the_loss_that_a_masked_mini_batch_trains_on_is_logged(regularised):
    def step(_):
        return train(regularised.callback(), [0, PADDING], mini_batches=2)

    ((_, gradients),) = same_with_and_without(lambda: in_a_process_group(step, 1))
    assert any(gradients[1])


@pytest.mark.parametrize("row", [np.array([1.0, 2.0]), torch.tensor([1.0, 2.0])], ids=type)
def test_reduce_metrics_takes_arrays_beside_lists(row):
    assert same_with_and_without(lambda: metric.reduce_metrics({"a": [row, [3, 4]]})) == {"a": 2.5}


def with_extras(samples):
    batch = proto(samples)
    ragged = [torch.ones(1 + row) for row in range(len(samples))]
    batch.batch["patches"] = torch.nested.as_nested_tensor(ragged, layout=torch.jagged)
    batch.non_tensor_batch["notes"] = ["a list"] * len(samples)
    return batch


def kl_metrics(batch):
    return ray_trainer.apply_kl_penalty(batch, core_algos.FixedKLController(0.1))[1]


def variance_metrics(batch):
    return metric_utils.compute_variance_proxy_metrics(batch)


@pytest.mark.parametrize("function", [kl_metrics, variance_metrics])
def test_a_padded_batch_with_columns_that_cannot_be_indexed(function):
    with switched(off=["all"]):
        assert function(with_extras([0, PADDING, 1]))
        expected = function(proto([0, 1]))
    assert function(with_extras([0, PADDING, 1])) == expected


@pytest.mark.parametrize("samples", [[0, 1], [0, PADDING]], ids=["real", "padded"])
def test_off_policy_metrics_of_nested_tensors(samples):
    batch, offsets = proto(samples).batch, torch.tensor([0, 3, 6])
    tensors = [
        torch.nested.nested_tensor_from_jagged(batch[key].flatten(), offsets)
        for key in ("old_log_probs", "rollout_log_probs", "response_mask")
    ]
    assert same_with_and_without(lambda: rollout_corr_helper.compute_offpolicy_metrics(*tensors))


def test_an_sft_worker_that_infers_while_it_trains(monkeypatch):
    infer_batch, train_batch = TrainingWorker.infer_batch, TrainingWorker.train_batch

    def infer(self, data, *, is_reference=False):
        return infer_batch(self, data)

    def train_with_a_reference(self, data):
        other = data.copy()
        other["input_ids"] = verl_samples.batch([4])["input_ids"]
        self.infer_batch(other, is_reference=True)
        return train_batch(self, data)

    monkeypatch.setattr(TrainingWorker, "infer_batch", infer)
    monkeypatch.setattr(TrainingWorker, "train_batch", train_with_a_reference)
    with switched(off=["all"]):
        expected = validation_losses([1])
    assert validation_losses([1], [1, PADDING]) == close_to(expected * 2)
