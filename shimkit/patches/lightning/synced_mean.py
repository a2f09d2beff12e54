"""self.log(..., sync_dist=True) reports 3.0 as the mean of 2, 2 and 2."""

from typing import Any

from shimkit.patches.lightning._packages import RESULTS, TRAINER, wraps_in
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "lightning-synced-mean",
    topic="metrics",
    symptom="With sync_dist=True, an epoch's mean is too high when the ranks have seen different "
    "numbers of samples.",
    cause="The number of samples is averaged over the ranks as an integer, and so rounded down.",
    cure="Averages it as a float. With equal numbers, the result is bit-identical.",
    window=Window("2.2.0", fault_is_older=True),
    needs=("torch",),
)


@wraps_in(TRAINER, PATCH, RESULTS, "_ResultMetric.compute")
def _average_the_count_exactly(upstream: Upstream, self: Any) -> Any:
    sync = self.meta.sync
    if not (self.is_tensor and self.meta.is_mean_reduction and sync.should) or sync.rank_zero_only:
        return upstream(self)

    def reduce_as_float(reduce: Upstream, tensor: Any) -> Any:
        if tensor.is_floating_point():
            return reduce(tensor)
        return reduce(tensor.double()).to(self.value.dtype)

    with temporarily(sync, "_fn", reduce_as_float):
        return upstream(self)


@PATCH.reproducer
def _log_2_on_uneven_ranks() -> Seen:
    from shimkit._rigs.lightning_logging import validate_on_ranks
    from shimkit._rigs.reproducing import judge

    (logged, _) = validate_on_ranks([{"x": [2.0]}, {"x": [2.0]}], [{"x": [2.0]}])
    text = f"the mean of 2, 2 and 2 on two ranks is {logged['x']}"
    return judge(logged["x"], healthy=2, faulty=logged["x"] == 3, text=text)
