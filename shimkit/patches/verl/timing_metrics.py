from typing import Any

from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "verl-timing-metrics",
    topic="metrics",
    symptom="compute_timing_metrics aborts the run when a batch has no response tokens.",
    cause="It divides the time by their number.",
    cure="Reports zero for such a section.",
    window=Window("0.7.1", "0.8.0", fixed="0.9.0", fault_is_older=True),
)


@PATCH.wraps("verl.trainer.ppo.metric_utils", "compute_timing_metrics")
def time_no_tokens(upstream: Upstream, batch: Any, timing_raw: dict[str, float]) -> Any:
    try:
        return upstream(batch, timing_raw)
    except ZeroDivisionError:
        metrics: dict[str, float] = {}
    for name, seconds in timing_raw.items():
        try:
            metrics |= upstream(batch, {name: seconds})
        except ZeroDivisionError:
            metrics |= {f"timing_s/{name}": seconds, f"timing_per_token_ms/{name}": 0.0}
    return metrics


@PATCH.reproducer
def time_an_aborted_batch() -> Seen:
    from verl.trainer.ppo import metric_utils

    from shimkit._rigs import verl_samples
    from shimkit._rigs.reproducing import crash_or, judge

    def attempt() -> Seen:
        batch = verl_samples.proto([0])
        batch.batch["attention_mask"][:, verl_samples.PROMPT :] = 0
        pace = metric_utils.compute_timing_metrics(batch, {"gen": 1.0})["timing_per_token_ms/gen"]
        return judge(pace, healthy=0, faulty=False, text=f"{pace} ms per token")

    return crash_or(attempt, ZeroDivisionError, "division by zero")
