"""What a checkpoint needs so that an epoch which `should_stop` has cut short can be finished."""

from typing import Any, TypedDict

from shimkit._loaders.protocols import reads_a_stream
from shimkit._loaders.sampling import sampling_of
from shimkit._streams.pipeline import steps
from shimkit._streams.readers import streams_in
from shimkit.patches.lightning._adapter import training_loaders


class Stop(TypedDict):
    data: list[str]  # A job's next stage may bring other data, which has no epoch to finish.
    metrics: dict[str, Any]  # The epoch's end may monitor one that its rest does not log again.


def stop_of(fit_loop: Any) -> Stop:
    # The public property may compute the metrics, which takes all ranks.
    logged = fit_loop.trainer._logger_connector._callback_metrics
    return Stop(
        data=outlines_of(fit_loop),
        metrics={name: each.detach() for name, each in logged.items() if hasattr(each, "detach")},
    )


def outlines_of(fit_loop: Any) -> list[str]:
    return list(map(_outline_of, training_loaders(fit_loop)))


def _outline_of(loader: Any) -> str:
    """Describe a loader by what stays the same on other ranks, workers or batch size."""
    dataset = getattr(loader, "dataset", None)
    parts: list[object] = [type(loader).__name__, type(dataset).__name__]
    for stream in streams_in(dataset):
        pipeline = stream._ex_iterable
        parts += [pipeline.num_shards, *(type(step).__name__ for step in steps(pipeline))]
    if dataset is not None and not reads_a_stream(loader) and (sampling := sampling_of(loader)):
        parts.append(sampling["rows"])
    return " ".join(map(str, parts))
