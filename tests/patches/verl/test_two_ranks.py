"""verl's own worker, engine loop and reduction on real Gloo processes.

The model, `forward_step`, the optimiser step and the GPU counters are stood in for.
"""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shimkit._rigs.verl_samples import PADDING
from shimkit._rigs.verl_sft import validation_losses
from shimkit._rigs.verl_worker import in_a_process_group, train
from support.patches import switched
from support.verl_losses import (
    CORRECTIONS,
    HAS_DISTILLATION,
    RELEASE,
    Loss,
    all_nan,
    close_to,
    counts_of,
)

DISTIL = [Loss("distil", "k3"), Loss("distil", "forward_kl_topk")] if HAS_DISTILLATION else []
LOSSES = [Loss("ppo"), Loss("ppo", "bypass_mode", options=CORRECTIONS[1]), Loss("sft"), *DISTIL]
# Before 0.9.0 the critic normalises on each rank, so its gradient depends on how many there are.
LOSSES += [Loss("value")] if RELEASE.release >= (0, 9) else []


def step(loss, shares, mini_batches=1):
    real = [sample for share in shares for sample in share if sample != PADDING]
    counts = counts_of(real, dp_size=len(shares))

    def on_rank(rank):
        callback = loss.callback(counts)
        return train(callback, shares[rank], mini_batches=mini_batches, top_k=loss.top_k)

    first, *others = in_a_process_group(on_rank, len(shares))
    assert all(repr(other) == repr(first) for other in others)
    return first


def assert_same(found, expected):
    assert found.metrics == close_to(expected.metrics)
    assert found.gradients[0] == close_to(expected.gradients[0])


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_one_rank_wholly_padded_changes_nothing(loss):
    with switched(off=["all"]):
        alone = step(loss, [[0, 1]])
    assert any(alone.gradients[0])
    assert_same(step(loss, [[0, 1], [PADDING, PADDING]]), alone)


@settings(max_examples=8)
@given(
    loss=st.sampled_from([Loss("ppo"), *DISTIL]),
    order=st.permutations([0, 1, PADDING, PADDING, PADDING, PADDING]),
    ranks=st.sampled_from([2, 3]),
)
def test_padding_ranks_and_micro_batches_anywhere(loss, order, ranks):
    assert_same(step(loss, [order[rank::ranks] for rank in range(ranks)]), step(loss, [[0, 1]]))


@pytest.mark.parametrize("loss", DISTIL, ids=repr)
def test_unpatched_the_padded_rank_aborts(loss):
    with switched(off=["all"]), pytest.raises(RuntimeError, match="Expected reduction dim"):
        step(loss, [[0], [PADDING]])


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_all_ranks_padded_gives_zero_loss_and_nan_extrema(loss):
    metrics, gradients = step(loss, [[PADDING], [PADDING]])
    assert metrics["loss"] == 0
    assert not any(gradients[0])
    assert all(math.isnan(value) for key, value in metrics.items() if key.endswith("ppo_kl"))
    if loss.kind == "distil":
        assert all_nan([metrics["distillation/loss_min"], metrics["distillation/loss_max"]])


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
def test_a_padding_mini_batch_neither_poisons_nor_dilutes_the_step(loss):
    with_padding = step(loss, [[0, PADDING], [1, PADDING]], mini_batches=2)
    assert_same(with_padding, step(loss, [[0], [1]]))
    assert not any(with_padding.gradients[1])


def test_masked_batches_anywhere_leave_the_validation_loss_of_sft_alone():
    with switched(off=["all"]):
        (expected,) = validation_losses([0, 1])
    healthy, padded, nothing = validation_losses([0, 1], [PADDING, 0, PADDING, 1], [PADDING])
    assert healthy == expected
    assert padded == close_to(expected)
    assert math.isnan(nothing)
