import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from verl.utils import metric
from verl.utils.metric import Metric

from shimkit.patches.verl._absent import ABSENT
from support.patches import switched

NUMBERS = st.floats(-1e6, 1e6)


def observed(kind, values):
    found = Metric(kind)
    found.extend(values)
    return pickle.loads(pickle.dumps(found))


@given(ranks=st.lists(st.lists(NUMBERS, max_size=3), min_size=1, max_size=4))
def test_extrema_pool_whatever_exists(ranks):
    values = [value for rank in ranks for value in rank]
    for kind, extreme in (("min", min), ("max", max)):
        found = Metric.aggregate_dp([observed(kind, rank) for rank in ranks])
        assert found == extreme(values) if values else math.isnan(found)


@given(values=st.lists(NUMBERS | st.just(ABSENT), min_size=6, max_size=6))
def test_a_mean_skips_absent_observations_on_any_rank(values):
    real = [value for value in values if not math.isnan(value)]
    expected = pytest.approx(np.mean(real) if real else math.nan, nan_ok=True, abs=1e-6)
    assert Metric.aggregate_dp([observed("mean", values[rank::2]) for rank in (0, 1)]) == expected
    assert metric.reduce_metrics({"a": values})["a"] == expected


def test_without_gaps_results_are_bit_identical_and_a_real_nan_shows(unpatched_examples):
    def results(case):
        kind, values = case
        ranks = [observed(kind, values[rank::2]) for rank in (0, 1)]
        lists = {kind: values, "nested": [values[:3], values[3:]], "own": ranks[0]}
        return Metric.aggregate_dp(ranks), metric.reduce_metrics(lists)

    cases = st.tuples(
        st.sampled_from(["min", "max", "mean", "sum"]),
        st.lists(NUMBERS | st.just(math.nan), min_size=6, max_size=6),
    )
    for case, expected in unpatched_examples(cases, results, count=25):
        assert repr(results(case)) == repr(expected), case


def test_a_real_nan_shows_beside_an_absent_observation():
    assert math.isnan(Metric.aggregate_dp([observed("mean", [1.0, ABSENT, math.nan])]))
    assert math.isnan(metric.reduce_metrics({"x/max": [1.0, ABSENT, math.nan]})["x/max"])


@pytest.mark.parametrize("kind", ["sum", "mean"])
def test_unequal_counts_stay_an_error_for_sums_and_means(kind):
    with pytest.raises(ValueError, match="same number of values"):
        Metric.aggregate_dp([observed(kind, [1.0]), observed(kind, [])])


def test_no_ranks_stays_an_error():
    with pytest.raises(ValueError, match="empty list"):
        Metric.aggregate_dp([])


@pytest.mark.parametrize(
    ("key", "values", "expected"),
    [
        ("x/max", [], math.nan),
        ("x/min", [[], []], math.nan),
        ("a", [[1.0, 2.0], []], 1.5),
        ("a", Metric("min"), math.nan),
        ("a", Metric("max"), math.nan),
    ],
)
def test_reduce_metrics_with_gaps(key, values, expected):
    with switched(off=["all"]), pytest.raises(ValueError, match=r"zero-size|inhomogeneous"):
        metric.reduce_metrics({key: values})
    assert metric.reduce_metrics({key: values})[key] == pytest.approx(expected, nan_ok=True)
