"""A row that only pads a rank has a weight in what `self.log` averages."""

import functools
from typing import Any

from shimkit.patches.lightning._packages import TRAINER, wraps_in
from shimkit.patches.lightning._padded_steps import Step, step_of
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "lightning-padded-logs",
    topic="metrics",
    symptom="On several ranks, a value that validation or testing logs with sync_dist=True counts "
    "some rows twice.",
    cause="DistributedSampler repeats rows to give all ranks the same number, and a batch is "
    "weighted by all of its rows.",
    cure="Weights the padded batch by its real rows, and leaves it out if it has none. The batches "
    "stay as they are.",
    window=Window("2.2.0", fault_is_older=True),
    needs=("torch",),
    requires=("lightning-synced-mean",),  # The ranks' counts are no longer equal.
)


@wraps_in(TRAINER, PATCH, "loops.evaluation_loop", "_EvaluationLoop._evaluation_step")
def _watch_logs(
    upstream: Upstream,
    self: Any,
    batch: Any,
    batch_idx: int,
    dataloader_idx: int,
    dataloader_iter: Any,
) -> Any:
    if (step := step_of(self, batch_idx, dataloader_idx, dataloader_iter)) is None:
        return upstream(self, batch, batch_idx, dataloader_idx, dataloader_iter)
    weigh = functools.partial(_weigh_by_real_rows, step, self._results)
    with step.running(self._results), temporarily(self._results, "update_metrics", weigh):
        return upstream(self, batch, batch_idx, dataloader_idx, dataloader_iter)


def _weigh_by_real_rows(
    step: Step, results: Any, upstream: Upstream, key: str, value: Any, batch_size: Any
) -> None:
    item = results[key]
    meta, sync = item.meta, item.meta.sync
    is_pooled = sync.should and not sync.rank_zero_only and sync.group is None
    if not (item.is_tensor and meta.on_epoch and is_pooled):
        holds_padding = False
    elif meta.is_mean_reduction:
        is_weighted_by_rows = isinstance(batch_size, int) and batch_size == step.rows
        holds_padding = step.holds_padding(key, keeps_to_rows=is_weighted_by_rows, is_scalar=True)
    else:  # A sum has no weight, and a repeated row moves no extremum.
        is_of_this_batch = step.holds_padding(key, keeps_to_rows=True, is_scalar=True)
        holds_padding = meta.is_sum_reduction and is_of_this_batch and step.is_only_padding

    if not holds_padding:
        upstream(key, value, batch_size)
    elif step.rows > 1:
        upstream(key, value, step.rows - 1)
    else:
        before = item.value
        upstream(key, value, 0)  # For the step's own value, which the peers may wait to reduce.
        item.value = before.to(item.value.dtype)


@PATCH.reproducer
def _log_3_rows_on_2_ranks() -> Seen:
    from shimkit._rigs.lightning_logging import validate_rows_on_ranks
    from shimkit._rigs.reproducing import judge

    mean = validate_rows_on_ranks([6.0, 0.0, 0.0])["logged"]
    text = f"the logged mean of 6, 0 and 0 on two ranks is {mean}"
    return judge(mean, healthy=2, faulty=mean == 3, text=text)
