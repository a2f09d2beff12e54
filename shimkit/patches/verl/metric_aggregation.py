from collections.abc import Iterator
from typing import Any

from shimkit.patches.verl._absent import ABSENT, is_absent
from shimkit.patching import Patch, Seen, Upstream, Window

_METRICS = "verl.utils.metric.utils"

PATCH = Patch(
    "verl-metric-aggregation",
    topic="metrics",
    symptom="Aggregating a metric raises ValueError when a rank or a batch observed nothing.",
    cause="The reductions need equal counts on all ranks, and at least one value.",
    cure="Reduces over the observations that exist, and gives NaN if there are none.",
    window=Window("0.7.1", fault_is_older=True),
    upstream="https://github.com/verl-project/verl/pull/7887",
)


@PATCH.wraps(_METRICS, "Metric._aggregate")
def skip_absent(upstream: Upstream, cls: Any, values: Any, aggregation: Any) -> Any:
    if any(map(is_absent, values)):
        values = [value for value in values if not is_absent(value)]
    if len(values) == 0 and aggregation.name != "SUM":
        return ABSENT
    return upstream(cls, values, aggregation)


@PATCH.wraps(_METRICS, "Metric.aggregate_dp")
def pool_ranks(upstream: Upstream, cls: Any, metric_lists: list[Any]) -> Any:
    values = [value for metric in metric_lists for value in metric.values]
    if not metric_lists or metric_lists[0].aggregation.name not in ("MIN", "MAX"):
        result = upstream(cls, metric_lists)  # For a sum or mean, unequal counts stay an error.
        if not any(map(is_absent, values)):
            return result
    return cls._aggregate(values, metric_lists[0].aggregation)


@PATCH.wraps(_METRICS, "reduce_metrics")
def reduce_what_exists(upstream: Upstream, metrics: dict[str, Any]) -> Any:
    for key, values in metrics.items():
        if isinstance(values, list | tuple) and _has_gaps(values):
            metrics[key] = [value for value in _leaves(values) if not is_absent(value)] or [ABSENT]
    return upstream(metrics)


def _has_gaps(values: Any) -> bool:
    leaves = list(_leaves(values))
    lengths = {len(value) if isinstance(value, list | tuple) else None for value in values}
    return not leaves or len(lengths) > 1 or any(map(is_absent, leaves))


def _leaves(values: Any) -> Iterator[Any]:
    for value in values:
        yield from _leaves(value) if isinstance(value, list | tuple) else [value]


@PATCH.reproducer
def aggregate_with_an_empty_rank() -> Seen:
    from verl.utils.metric import Metric

    from shimkit._rigs.reproducing import crash_or, judge

    def attempt() -> Seen:
        lowest = Metric.aggregate_dp([Metric("min", 2.0), Metric("min")])
        return judge(
            lowest, healthy=2.0, faulty=False, text=f"the minimum of [2.0], [] is {lowest}"
        )

    return crash_or(attempt, ValueError, "same number of values")
