import copy
import itertools
from collections.abc import Iterator
from typing import Any

from shimkit.patches.verl._absent import ABSENT, is_absent
from shimkit.patching import Patch, Seen, Upstream, Window

_METRICS = "verl.utils.metric.utils"
_TRAINER_V1 = "verl.trainer.ppo.v1.utils"
_FULLY_ASYNC = "verl.experimental.fully_async_policy.detach_utils"
_ZERO_WITHOUT_TOKENS = ("loss", "/grad_norm", "actor/entropy")

PATCH = Patch(
    "verl-metric-aggregation",
    topic="metrics",
    symptom="Aggregating a metric raises ValueError when a rank or a batch observed nothing.",
    cause="The reductions need equal counts on all ranks, and at least one value.",
    cure="Reduces over the observations that exist, in the workers and in the trainers' "
    "aggregators, and gives NaN if there are none.",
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
    unobserved = [key for key, values in metrics.items() if is_absent(values)]
    for key, values in metrics.items():
        if isinstance(values, list | tuple) and _has_gaps(values):
            metrics[key] = [value for value in _leaves(values) if not is_absent(value)]
            if not metrics[key]:
                metrics[key] = ABSENT
                unobserved.append(key)
    reduced = upstream(metrics)
    reduced.update(dict.fromkeys(unobserved, ABSENT))  # NumPy may turn it into a plain NaN.
    return reduced


@PATCH.wraps(_TRAINER_V1, "MetricsAggregator._aggregate_single_metric", optional=True)
@PATCH.wraps(_FULLY_ASYNC, "MetricsAggregator._aggregate_single_metric", optional=True)
def skip_absent_sub_steps(upstream: Upstream, self: Any, metric_name: str, values: Any) -> Any:
    observed = [not is_absent(value) for value in values]
    if values and not any(observed):
        return ABSENT
    if metric_name.endswith(_ZERO_WITHOUT_TOKENS):
        observed = _sub_steps_with_tokens(self, metric_name, values) or observed
    if all(observed):
        return upstream(self, metric_name, values)
    aggregator = copy.copy(self)  # Its weights have to line up with the values that are left.
    if hasattr(self, "metric_weights"):
        weights = itertools.compress(self.metric_weights[metric_name], observed)
        aggregator.metric_weights = {metric_name: list(weights)}
    elif len(self.sample_counts) == len(values):
        aggregator.sample_counts = list(itertools.compress(self.sample_counts, observed))
    return upstream(aggregator, metric_name, list(itertools.compress(values, observed)))


def _sub_steps_with_tokens(aggregator: Any, metric_name: str, values: Any) -> list[bool]:
    """A loss over no tokens is zero, and a mean of the same sub-step shows that it had none."""
    mean = "critic/vpred_mean" if metric_name.startswith("critic/") else "actor/ppo_kl"
    means = aggregator.metric_values.get(mean, ())
    if len(means) != len(values):
        return []
    pairs = zip(values, means, strict=True)
    kept = [not is_absent(value) and not (value == 0 and is_absent(mean)) for value, mean in pairs]
    return kept if any(kept) else []


def _has_gaps(values: Any) -> bool:
    leaves = list(_leaves(values))
    lengths = {len(value) if _is_a_row(value) else None for value in values}
    return not leaves or len(lengths) > 1 or any(map(is_absent, leaves))


def _is_a_row(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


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
