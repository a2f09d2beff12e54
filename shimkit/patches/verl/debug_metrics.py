import math
from typing import Any

from shimkit.patches.verl._absent import all_absent
from shimkit.patches.verl._padding import with_tensors
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "verl-debug-metrics",
    topic="metrics",
    symptom="calculate_debug_metrics aborts the run when every token is masked.",
    cause="It takes the maximum of nothing.",
    cure="Gives NaN, and marks the comparison as not valid.",
    window=Window("0.7.1", "0.7.1", fixed="0.8.0", fault_is_older=True),
    upstream="https://github.com/verl-project/verl/issues/5956",
)


@PATCH.wraps("verl.utils.debug.metrics", "calculate_debug_metrics")
def compare_nothing(upstream: Upstream, data: Any) -> Any:
    try:
        return upstream(data)
    except RuntimeError:
        mask = data.batch.get("response_mask", data.batch.get("attention_mask", None))
        if mask is None or mask[:, -data.batch["responses"].shape[1] :].any():
            raise
    metrics = all_absent(upstream(with_tensors(data, response_mask=mask.new_ones(mask.shape))))
    return metrics | {"training/rollout_probs_diff_valid": 0}


@PATCH.reproducer
def compare_only_padding() -> Seen:
    from verl.utils.debug import metrics

    from shimkit._rigs import verl_samples
    from shimkit._rigs.reproducing import crash_or, judge

    def attempt() -> Seen:
        found = metrics.calculate_debug_metrics(verl_samples.proto([verl_samples.PADDING]))
        gap = found["training/rollout_probs_diff_max"]
        return judge(math.isnan(gap), healthy=True, faulty=False, text=f"the largest gap is {gap}")

    return crash_or(attempt, RuntimeError, "Expected reduction dim")
