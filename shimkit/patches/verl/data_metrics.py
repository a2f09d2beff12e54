import math
from typing import Any

from shimkit.patches.verl._absent import ABSENT, all_absent
from shimkit.patches.verl._padding import with_one_token, with_tensors
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "verl-data-metrics",
    topic="metrics",
    symptom="compute_data_metrics aborts the run on a batch without rows; on 0.7.1, also when "
    "every response is aborted or masked.",
    cause="It takes the maximum of nothing.",
    cure="Gives NaN for what was not observed.",
    window=Window("0.7.1", fault_is_older=True),
)

_OF_TOKENS = ("critic/advantages/", "critic/returns/", "critic/values/", "critic/vf_explained_var")
_OF_RESPONSES = ("critic/score/", "critic/rewards/", "response_length_non_aborted/")


@PATCH.wraps("verl.trainer.ppo.metric_utils", "compute_data_metrics")
def describe_what_exists(upstream: Upstream, batch: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return _mark_unobserved(upstream(batch, *args, **kwargs), batch)
    except (RuntimeError, ValueError):
        if len(batch) == 0:
            return all_absent(upstream(_one_row_like(batch), *args, **kwargs))
        attention, mask = batch.batch["attention_mask"].clone(), batch.batch["response_mask"]
        responses = attention[:, -batch.batch["responses"].shape[-1] :]
        all_aborted, all_masked = not responses.any(), not mask.any()
        if not (all_aborted or all_masked):
            raise
    # Run upstream with one token unmasked, then mark all that came of that token as absent.
    if all_aborted:
        responses[0, 0] = 1
    with_token = with_tensors(batch, attention_mask=attention, response_mask=with_one_token(mask))
    metrics = upstream(with_token, *args, **kwargs)
    unobserved = _OF_TOKENS + (_OF_RESPONSES if all_aborted else ())
    metrics |= {key: ABSENT for key in metrics if key.startswith(unobserved)}
    if all_aborted:
        metrics |= {key: 0.0 for key in metrics if key.startswith("response_length/")}
        metrics["response/aborted_ratio"] = 1.0
    return metrics


def _mark_unobserved(metrics: dict[str, Any], batch: Any) -> dict[str, Any]:
    """From 0.8.0, upstream gives a plain NaN here, which an aggregator takes for a real one."""
    unobserved: tuple[str, ...] = (
        _OF_RESPONSES if metrics.get("response/aborted_ratio") == 1 else ()
    )
    if math.isnan(metrics.get("critic/returns/mean", 0)) and not batch.batch["response_mask"].any():
        unobserved += _OF_TOKENS
    metrics.update({key: ABSENT for key in metrics if key.startswith(unobserved)})
    return metrics


def _one_row_like(batch: Any) -> Any:
    import numpy as np

    tensors = {key: value.new_ones((1, *value.shape[1:])) for key, value in batch.batch.items()}
    return batch.from_dict(tensors, {key: np.ones(1) for key in batch.non_tensor_batch})


@PATCH.reproducer
def describe_no_rows() -> Seen:
    from verl.trainer.ppo import metric_utils

    from shimkit._rigs import verl_samples
    from shimkit._rigs.reproducing import crash_or, judge

    def attempt() -> Seen:
        score = metric_utils.compute_data_metrics(verl_samples.proto([0])[:0])["critic/score/max"]
        return judge(
            math.isnan(score), healthy=True, faulty=False, text=f"the top score is {score}"
        )

    return crash_or(attempt, RuntimeError, "Expected reduction dim")
