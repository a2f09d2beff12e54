from typing import Any

from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "verl-validation-metrics",
    topic="metrics",
    symptom="Validation aborts with TypeError when a reward function leaves a value as None.",
    cause="The None is averaged with the numbers.",
    cure="Skips it. A prompt with a gap gets no majority vote, as in the fixed release.",
    window=Window("0.7.1", "0.9.0", fixed="0.9.1", fault_is_older=True),
)


@PATCH.wraps("verl.trainer.ppo.metric_utils", "process_validation_metrics")
def skip_none(
    upstream: Upstream,
    data_sources: Any,
    sample_uids: Any,
    infos_dict: dict[str, list[Any]],
    *args: Any,
    **kwargs: Any,
) -> Any:
    try:
        return upstream(data_sources, sample_uids, infos_dict, *args, **kwargs)
    except TypeError:
        if not any(value is None for values in infos_dict.values() for value in values):
            raise
    prompts = list(zip(data_sources, sample_uids, strict=True))

    def summarise(rows: list[int], **columns: list[Any]) -> Any:
        picked = {name: [column[row] for row in rows] for name, column in columns.items()}
        sources, uids = ([prompts[row][part] for row in rows] for part in (0, 1))
        return upstream(sources, uids, picked, *args, **kwargs)

    result, votes = summarise([]), infos_dict.get("pred")
    for name, values in infos_dict.items():
        present = [row for row, value in enumerate(values) if value is not None]
        for source, found in summarise(present, value=values).items():
            result[source][name].update(found["value"])
        if votes is None:
            continue
        gaps = {p for p, *pair in zip(prompts, values, votes, strict=True) if None in pair}
        whole = [row for row in present if prompts[row] not in gaps]
        for source, found in summarise(whole, value=values, pred=votes).items():
            for metric in [metric for metric in found["value"] if metric.startswith("maj@")]:
                result[source][name][metric] = found["value"][metric]
    return result


@PATCH.reproducer
def validate_with_a_gap() -> Seen:
    from verl.trainer.ppo import metric_utils

    from shimkit._rigs.reproducing import crash_or, judge

    def attempt() -> Seen:
        found = metric_utils.process_validation_metrics("dd", "ab", {"score": [1.0, None]})
        mean = found["d"]["score"]["mean@1"]
        return judge(mean, healthy=1, faulty=False, text=f"the mean of 1.0 and None is {mean}")

    return crash_or(attempt, TypeError, "NoneType")
