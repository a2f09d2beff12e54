"""The trainers' aggregators, which combine the sub-steps of one step, read the placeholder."""

import importlib
import math
import pickle

import pytest
from hypothesis import strategies as st
from verl.trainer.ppo import metric_utils
from verl.utils import metric

from shimkit._rigs.verl_samples import PADDING, proto
from shimkit.patches.verl._absent import ABSENT
from support.verl_losses import RELEASE, Loss

# Each one's first release, module and arguments. Ray is imported, and never started.
AGGREGATORS = {
    "fully-async": ((0, 8), "verl.experimental.fully_async_policy.detach_utils", (1,)),
    "v1": ((0, 9), "verl.trainer.ppo.v1.utils", ()),
}


@pytest.fixture(scope="module", params=AGGREGATORS)
def aggregate(request):
    first, module, arguments = AGGREGATORS[request.param]
    if RELEASE.release < first:
        pytest.skip("this release has no such trainer")
    make = importlib.import_module(module).MetricsAggregator

    def aggregate(*sub_steps):
        aggregator = make(*arguments)
        for metrics, sample_count in sub_steps:
            aggregator.add_step_metrics(pickle.loads(pickle.dumps(metrics)), sample_count)
        return aggregator.get_aggregated_metrics()

    return aggregate


def sub_step(sample):
    metrics = Loss("ppo").accumulate([[sample]])[2]
    data = metric_utils.compute_data_metrics(proto([sample]))
    return metrics | {key: data[key] for key in data if "advantages" in key}, 2 + sample


def test_a_wholly_masked_sub_step_changes_no_mean_extremum_or_loss(aggregate, unpatched_examples):
    def without_padding(order):
        return aggregate(*(sub_step(sample) for sample in order if sample != PADDING))

    orders = st.permutations([0, 1, PADDING, PADDING])
    for order, expected in unpatched_examples(orders, without_padding, count=6):
        assert expected["actor/ppo_kl"] * expected["actor/pg_loss"]
        assert aggregate(*map(sub_step, order)) == expected, order


def test_with_only_masked_sub_steps_a_mean_is_nan_and_a_loss_zero(aggregate):
    found = aggregate(sub_step(PADDING), sub_step(PADDING))
    assert math.isnan(found["actor/ppo_kl"])
    assert found["actor/pg_loss"] == 0


@pytest.mark.parametrize("key", ["x/mean", "x/max", "x/min", "x/sum"])
def test_the_placeholder_survives_the_reduction_before_the_aggregator(aggregate, key):
    reduced = [metric.reduce_metrics({key: values}) for values in ([ABSENT] * 9, ABSENT, [3.0])]
    assert aggregate(*((each, 1) for each in reduced)) == {key: 3.0}


def test_a_real_nan_and_a_real_zero_loss_still_count(aggregate):
    found = aggregate(
        ({"actor/ppo_kl": math.nan, "actor/loss": 0.0}, 1),
        ({"actor/ppo_kl": ABSENT, "actor/loss": 0.0}, 1),
        ({"actor/ppo_kl": 1.0, "actor/loss": 4.0}, 1),
    )
    assert math.isnan(found["actor/ppo_kl"])
    assert found["actor/loss"] == 2
