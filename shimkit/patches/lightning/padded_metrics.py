"""A row that only pads a rank is counted by torchmetrics.

For one evaluation step, we stand before `update` and `forward` of the module's and the callbacks'
metrics. In the padded batch, a metric whose arguments have one entry a row gets them less the last.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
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

_FEW = 256  # A longer list or dict holds outputs, and is not searched for metrics in each step.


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
    metrics = _metrics_of(self.trainer)
    updates = _Updates(step, metrics)
    with step.running(self._results), contextlib.ExitStack() as stack:
        for owner, method in _methods_that_update(metrics):
            instance = () if isinstance(owner, type) else (owner,)
            fix = functools.partial(updates.call, method, instance)
            stack.enter_context(temporarily(owner, method, fix))
        return upstream(self, batch, batch_idx, dataloader_idx, dataloader_iter)


def _metrics_of(trainer: Any) -> list[Any]:
    """Find those that the module and the callbacks hold, also in a plain list or dict."""
    from torch.nn import Module, ModuleList
    from torchmetrics import Metric, MetricCollection

    owners = (trainer.lightning_module, *trainer.callbacks)
    held = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
    groups = [each for each in held if type(each) in (dict, list, tuple) and len(each) <= _FEW]
    inside = [each.values() if type(each) is dict else each for each in groups]
    found = itertools.chain(owners, held, *inside)
    modules = ModuleList(each for each in found if isinstance(each, Module)).modules()  # Each once.
    return [each for each in modules if isinstance(each, Metric | MetricCollection)]


def _methods_that_update(metrics: list[Any]) -> list[tuple[Any, str]]:
    """Name classes where we can: a wrapper on an instance would go into its copies and pickles.

    A metric's `update` is the exception, as torchmetrics keeps it there and leaves it out of both.
    """
    from torchmetrics import Metric

    methods = {}
    for metric in metrics:
        if isinstance(metric, Metric):
            methods[id(metric)] = (metric, "update")
        # A collection's forward only calls its members.
        name = "forward" if isinstance(metric, Metric) else "update"
        kind = next(each for each in type(metric).__mro__ if name in vars(each))
        methods[id(kind)] = (kind, name)
    return list(methods.values())


class _Updates:
    """Acts on the calls that the program makes in one step, and not on those inside them."""

    def __init__(self, step: Step, metrics: list[Any]) -> None:
        self._step = step
        self._watched = set(map(id, metrics))
        self._is_inside = False

    def call(
        self, method: str, bound: tuple[Any, ...], upstream: Upstream, /, *args: Any, **kwargs: Any
    ) -> Any:
        as_called = functools.partial(upstream, *args, **kwargs)
        metric, *arguments = (*bound, *args)
        if self._is_inside or id(metric) not in self._watched:
            return as_called()
        self._is_inside = True
        try:
            if not self._holds_padding(metric, method, [*arguments, *kwargs.values()]):
                return as_called()
            return self._without_padding(metric, method, as_called, arguments, kwargs)
        finally:
            self._is_inside = False

    def _holds_padding(self, metric: Any, method: str, arguments: list[Any]) -> bool:
        step = self._step
        counts = {count for each in arguments for count in _metric_rows.row_counts(each)}
        rows = counts - {_metric_rows.SCALAR}
        # A scalar cannot be taken apart, but can be left out if it is all padding.
        return (
            step.holds_padding(id(metric), keeps_to_rows=rows <= {step.rows}, is_scalar=not rows)
            and (counts == {step.rows} or (bool(counts) and step.is_only_padding))
            and (step.rows == 1 or not _metric_rows.may_reorder(step.loader.collate_fn))
            and (method == "update" or _metric_rows.is_torchmetrics_own(metric, "forward"))
            and _metric_rows.pools_rows(metric)
        )

    def _without_padding(
        self, metric: Any, method: str, as_called: Callable[[], Any], args: Any, kwargs: Any
    ) -> Any:
        """Make the program's call on copies of the states, and then ours on the states.

        The first gives a `forward` its value, which the program may gather. It also shows whether
        an `update` of the program's own does more than add to its states: then that call stands.
        """
        parts = _metric_rows.parts_of(metric)
        custom = [each for each in parts if not _metric_rows.is_torchmetrics_own(each, "update")]
        if method == "update" and not custom:
            self._update_with_real_rows(metric, args, kwargs)
            return None

        def side_effects() -> object:
            return custom and (self._step.collectives, _metric_rows.notes_of(custom))

        states, before = _metric_rows.states_of(metric), side_effects()
        _metric_rows.set_states(states, as_copies=True)
        value = as_called()
        if side_effects() == before:
            with_padding = _metric_rows.states_of(metric)
            _metric_rows.set_states(states)
            try:
                self._update_with_real_rows(metric, args, kwargs)
            except Exception:  # noqa: BLE001 - it took the whole batch, so it needs that shape
                _metric_rows.set_states(with_padding)
        return value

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
