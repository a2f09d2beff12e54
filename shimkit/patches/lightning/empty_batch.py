"""One batch of zero rows turns an epoch's mean into NaN."""

import math
from typing import Any

from shimkit.patches.lightning._packages import RESULTS, TRAINER, wraps_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-empty-batch",
    topic="metrics",
    symptom="One batch of zero rows makes a mean that is logged for the epoch NaN.",
    cause="The mean of no rows is NaN, and stays NaN when it is weighted by a batch size of 0.",
    cure="Leaves that batch out of the epoch's mean.",
    window=Window("2.2.0", fault_is_older=True),
    needs=("torch",),
)


@wraps_in(TRAINER, PATCH, RESULTS, "_ResultMetric.update")
def _skip_batches_without_rows(upstream: Upstream, self: Any, value: Any, batch_size: Any) -> Any:
    if not (self.is_tensor and self.meta.on_epoch and self.meta.is_mean_reduction):
        return upstream(self, value, batch_size)
    before = self.value
    result = upstream(self, value, batch_size)
    if isinstance(batch_size, type(before)):
        # A count of tokens on the device, which must not be waited for.
        self.value = self.value.where(batch_size != 0, before)
    elif batch_size == 0:
        self.value = before.to(self.value.dtype)  # The ranks' dtypes have to stay the same.
    return result


@PATCH.reproducer
def _log_an_empty_batch() -> Seen:
    from shimkit._rigs.lightning_logging import validate_on_ranks
    from shimkit._rigs.reproducing import judge

    (logged,) = validate_on_ranks([{"x": [2.0]}, {"x": []}])
    text = f"the mean of a batch [2] and a batch [] is {logged['x']}"
    return judge(logged["x"], healthy=2, faulty=math.isnan(logged["x"]), text=text)
