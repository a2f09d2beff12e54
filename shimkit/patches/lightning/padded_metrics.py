"""A row that only pads a rank is counted by torchmetrics.

For one evaluation step, we stand before `update` and `forward` of the module's and the callbacks'
metrics. In the padded batch, a metric whose arguments have one entry a row gets them less the last.
"""

import contextlib
import functools
from typing import Any

from shimkit._metrics.empty_metric import ONLY_PADDING
from shimkit.patches.lightning import _metric_rows
from shimkit.patches.lightning._packages import TRAINER, wraps_in
from shimkit.patches.lightning._padded_steps import Step, step_of
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "lightning-padded-metrics",
    topic="metrics",
    symptom="On several ranks, torchmetrics counts some rows twice in validation and testing: an "
    "accuracy of 1 in 5 comes out as 0.333.",
    cause="DistributedSampler repeats rows to give all ranks the same number.",
    cure="Leaves the repeated row out of each update whose arguments have one entry a row. The "
    "batches stay as they are, and so does the value that calling a metric returns.",
    window=Window("2.2.0", fault_is_older=True),
    upstream="https://github.com/Lightning-AI/pytorch-lightning/issues/4732",
    needs=("torch", "torchmetrics"),
    requires=("torchmetrics-empty-rank",),  # A rank may hold nothing but padding.
)


@wraps_in(TRAINER, PATCH, "loops.evaluation_loop", "_EvaluationLoop._evaluation_step")
def _watch_metrics(
    upstream: Upstream,
    self: Any,
    batch: Any,
    batch_idx: int,
    dataloader_idx: int,
    dataloader_iter: Any,
) -> Any:
    if (step := step_of(self, batch_idx, dataloader_idx, dataloader_iter)) is None:
        return upstream(self, batch, batch_idx, dataloader_idx, dataloader_iter)
    updates = _Updates(step)
    with step.running(), contextlib.ExitStack() as stack:
        for metric, method in _methods_that_update(self.trainer):
            fix = functools.partial(updates.call, metric, method)
            stack.enter_context(temporarily(metric, method, fix))
        return upstream(self, batch, batch_idx, dataloader_idx, dataloader_iter)


def _methods_that_update(trainer: Any) -> list[tuple[Any, str]]:
    from torch.nn import Module
    from torchmetrics import Metric, MetricCollection

    held = [value for callback in trainer.callbacks for value in vars(callback).values()]
    roots = [each for each in (trainer.lightning_module, *held) if isinstance(each, Module)]
    modules = {id(each): each for root in roots for each in root.modules()}.values()
    # A collection's forward only calls its members.
    return [
        *((each, "update") for each in modules if isinstance(each, Metric | MetricCollection)),
        *((each, "forward") for each in modules if isinstance(each, Metric)),
    ]


class _Updates:
    """Acts on the calls that the program makes in one step, and not on those inside them."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._is_inside = False

    def call(
        self, metric: Any, method: str, upstream: Upstream, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_inside:
            return upstream(*args, **kwargs)
        self._is_inside = True
        try:
            if not self._holds_padding(metric, method, [*args, *kwargs.values()]):
                return upstream(*args, **kwargs)
            value = None
            if method == "forward":  # The program may gather this value, so it keeps its shape.
                with _metric_rows.states_kept(metric):
                    value = upstream(*args, **kwargs)
            self._update_with_real_rows(metric, args, kwargs)
            return value
        finally:
            self._is_inside = False

    def _holds_padding(self, metric: Any, method: str, arguments: list[Any]) -> bool:
        step = self._step
        counts = {count for each in arguments for count in _metric_rows.row_counts(each)}
        rows = counts - {_metric_rows.SCALAR}
        # A scalar cannot be taken apart, but can be left out if it is all padding.
        return (
            step.holds_padding(id(metric), keeps_to_rows=rows <= {step.rows})
            and (counts == {step.rows} or (bool(counts) and step.is_only_padding))
            and (step.rows == 1 or not _metric_rows.may_reorder(step.loader.collate_fn))
            and (method == "update" or _metric_rows.is_torchmetrics_own(metric, "forward"))
            and _metric_rows.pools_rows(metric)
        )

    def _update_with_real_rows(self, metric: Any, args: Any, kwargs: Any) -> None:
        if self._step.rows > 1:
            cut = _metric_rows.without_last_row
            metric.update(*map(cut, args), **cut(kwargs))
            return
        for part in _metric_rows.parts_of(metric):
            part._computed = None  # With a cached result, it would not join its peers' gather.
            part._update_count = part._update_count or ONLY_PADDING


@PATCH.reproducer
def _average_3_rows_on_2_ranks() -> Seen:
    from shimkit._rigs.lightning_logging import validate_rows_on_ranks
    from shimkit._rigs.reproducing import judge

    mean = validate_rows_on_ranks([6.0, 0.0, 0.0])["metric"]
    text = f"the MeanMetric of 6, 0 and 0 on two ranks is {mean}"
    return judge(mean, healthy=2, faulty=mean == 3, text=text)
