"""compute() hangs or aborts when one of the ranks has seen no data."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from shimkit.patches.torchmetrics import _states
from shimkit.patches.torchmetrics._declarations import is_built_in, is_declared_to_hold_tensors
from shimkit.patches.torchmetrics._peers import Peers
from shimkit.patching import Patch, Seen, Upstream, Window, warn_once

PATCH = Patch(
    "torchmetrics-empty-rank",
    topic="metrics",
    symptom="When a rank has never called update(), compute() hangs, aborts in the transport, or "
    "gives a result that the empty rank has skewed.",
    cause="Metric._sync_dist gathers each tensor that the rank holds. An empty rank holds fewer "
    "than its peers, or holds them with another dtype or shape, so the collectives do not match.",
    cure="The ranks first compare what they hold. If it differs, each sends placeholders for what "
    "it lacks, which are dropped before the states are reduced. Adds one small gather to a sync.",
    # Older classification metrics keep what they learn in update() outside their states.
    window=Window("0.11.0", fault_is_older=True),
    upstream="https://github.com/Lightning-AI/torchmetrics/issues/3336",
)


@PATCH.wraps("torchmetrics.metric", "Metric._sync_dist")
def _leave_out_what_is_absent(
    upstream: Upstream, self: Any, dist_sync_fn: Upstream | None = None, process_group: Any = None
) -> None:
    from torchmetrics.utilities.distributed import gather_all_tensors

    gather = dist_sync_fn or gather_all_tensors
    if not _do_all_ranks_meet(self):
        upstream(self, gather, process_group)
        return
    peers = Peers(self, gather, process_group or self.process_group)
    is_empty = _states.is_empty(self)
    counts = peers.exchange(None if is_empty else _states.gather_counts(self))
    if all(each == counts[0] for each in counts):
        upstream(self, gather, process_group)
        return

    layouts = peers.exchange({} if is_empty else _states.layouts_of(self))
    real_on = _states.add_placeholders(self, layouts, peers.device)

    def gather_what_is_real(tensor: Any, group: Any = None) -> list[Any]:
        gathered = gather(tensor, group=group)
        return [gathered[rank] for rank in real_on.get(id(tensor), range(len(gathered)))]

    upstream(self, gather_what_is_real, process_group)
    if sum(map(bool, layouts)) == 1 and is_built_in(self):
        _states.unstack(self)


def _do_all_ranks_meet(metric: Any) -> bool:
    """Upstream gathers only tensors, so one rank alone may compute a metric that has none."""
    if not metric._reductions:
        return False
    if _states.holds_a_tensor(metric) or is_declared_to_hold_tensors(metric):
        return True
    states = [getattr(metric, name) for name in metric._reductions]
    if not all(isinstance(state, list) and not state for state in states):
        return False
    warn_once(
        f"{type(metric).__name__} has no data on this rank, and does not say whether its list "
        "states hold tensors. If they do, the other ranks will hang in compute(). To cure that, "
        f"annotate a state in the class: `{next(iter(metric._reductions))}: list[Tensor]`."
    )
    return False


@PATCH.wraps("torchmetrics.metric", "Metric.sync_context")
def _stay_usable_without_data(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    # Many metrics raise when there is no data. One process can carry on after that, but upstream
    # would leave every rank marked as synced.
    context = upstream(self, *args, **kwargs)
    return context if self._update_count else _unsyncing_on_error(self, context)


@contextlib.contextmanager
def _unsyncing_on_error(metric: Any, context: Any) -> Iterator[None]:
    with context, contextlib.ExitStack() as on_error:
        on_error.callback(_unsync, metric)
        yield
        on_error.pop_all()


def _unsync(metric: Any) -> None:
    if metric._is_synced:
        metric.unsync()


@PATCH.wraps(
    "torchmetrics.detection.mean_ap", "MeanAveragePrecision._gather_tuple_list", optional=True
)
def _gather_masks(upstream: Upstream, list_to_gather: Any, process_group: Any = None) -> list[Any]:
    # The one state that bypasses Metric._sync_dist. Upstream cuts all lists to rank 0's length.
    lists = upstream([list_to_gather], process_group)
    rows = itertools.zip_longest(*lists)
    return [masks for row in rows for masks in row if masks is not None]


@PATCH.reproducer
def _reproduce() -> Seen:
    import torchmetrics  # noqa: F401

    from shimkit._rigs.ranks import results_of, run_ranks
    from shimkit._rigs.reproducing import judge

    outcomes = run_ranks(_average_precision_with_rank_1_empty)
    first, empty = outcomes
    # Rank 1 gathers nothing, raises and ends, which spares us the wait for rank 0's timeout.
    is_abandoned = "gather_all_tensors" in first.traceback and "by peer" in first.value
    if is_abandoned and empty.kind == "raised" and "gather_all_tensors" not in empty.traceback:
        return Seen(True, "rank 0 is left waiting in a gather that empty rank 1 never joins")
    scores = results_of(outcomes)
    return judge(scores, healthy=[0.5, 0.5], faulty=False, text=f"the ranks compute {scores}")


def _average_precision_with_rank_1_empty(rank: int) -> float:
    import torch
    from torchmetrics.retrieval import RetrievalMAP

    warnings.simplefilter("ignore")  # About compute() before update().
    metric = RetrievalMAP()
    if rank == 0:
        metric.update(torch.tensor([0.9, 0.1]), torch.tensor([0, 1]), torch.tensor([0, 0]))
    return float(metric.compute())
