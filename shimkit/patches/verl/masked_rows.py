from typing import Any

from shimkit._metrics.host_copy import start_host_copy
from shimkit.patches.verl._absent import all_absent
from shimkit.patches.verl._padding import only_rows, rows_with_tokens, with_one_token
from shimkit.patches.verl._rollout import CORRECT, MODULE, NORMALISE, named_options
from shimkit.patching import Patch, Seen, Upstream, Window, is_applied

PATCH = Patch(
    "verl-masked-rows",
    topic="metrics",
    symptom="Padding rows skew the rollout-correction and variance metrics, such as training_ppl.",
    cause="A row without tokens enters the per-sequence means and extrema as a zero.",
    cure="Works the metrics out again on the other rows. Weights and losses stay as they are.",
    window=Window("0.7.1", fault_is_older=True),
)


@PATCH.wraps(MODULE, CORRECT)
def correction_metrics(
    upstream: Upstream,
    old_log_prob: Any,
    rollout_log_prob: Any,
    response_mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    tensors, real = (old_log_prob, rollout_log_prob, response_mask), rows_with_tokens(response_mask)
    all_real = start_host_copy(real.all())
    weights, mask, metrics = upstream(*tensors, *args, **kwargs)
    if not all_real() and real.any():
        options = named_options(args, kwargs) | {NORMALISE: False}
        metrics |= upstream(*(tensor[real] for tensor in tensors), **options)[2]
    return weights, mask, metrics


@PATCH.wraps(MODULE, "compute_offpolicy_metrics")
def off_policy_metrics(
    upstream: Upstream, old_log_prob: Any, rollout_log_prob: Any, response_mask: Any
) -> Any:
    tensors, real = (old_log_prob, rollout_log_prob, response_mask), rows_with_tokens(response_mask)
    all_real = start_host_copy(real.all())
    try:
        metrics = upstream(*tensors)
    except AssertionError:
        if real.any():
            raise
        return all_absent(upstream(old_log_prob, rollout_log_prob, with_one_token(response_mask)))
    return metrics if all_real() else upstream(*(t if t is None else t[real] for t in tensors))


@PATCH.wraps("verl.trainer.ppo.metric_utils", "compute_variance_proxy_metrics")
def variance_metrics(upstream: Upstream, batch: Any, *args: Any, **kwargs: Any) -> Any:
    metrics = upstream(batch, *args, **kwargs)
    # This runs in the trainer, on the host. Without its inputs, upstream returns nothing.
    if not metrics or (real := rows_with_tokens(batch.batch["response_mask"])).all():
        return metrics
    if real.any():
        return upstream(only_rows(batch, real), *args, **kwargs)
    return all_absent(metrics) if is_applied("verl-metric-aggregation") else metrics


@PATCH.reproducer
def add_two_masked_rows() -> Seen:
    from verl.trainer.ppo import rollout_corr_helper

    from shimkit._rigs import verl_samples
    from shimkit._rigs.reproducing import judge

    def perplexity(samples: list[int]) -> float:
        data = verl_samples.batch(samples)
        tensors = data["old_log_probs"], data["rollout_log_probs"], data["response_mask"]
        return float(rollout_corr_helper.compute_offpolicy_metrics(*tensors)["training_ppl"])

    real, padded = (
        perplexity([0, 1]),
        perplexity([0, 1, verl_samples.PADDING, verl_samples.PADDING]),
    )
    text = f"training_ppl is {real:.2f}, and {padded:.2f} with two padding rows"
    return judge(padded, healthy=real, faulty=padded < real, text=text)
