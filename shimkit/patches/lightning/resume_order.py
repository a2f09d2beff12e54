"""On several ranks, Lightning wraps torchdata's random sampler in one that hides its state.

The wrapper draws a pass's whole order as it begins, so the generator has moved on by the time of a
save. This patch notes its state from before, which travels with each rank's position.
"""

import weakref
from collections.abc import Callable
from typing import Any

from shimkit._streams.loader_state import Position
from shimkit._streams.pipeline import is_a
from shimkit._streams.side_table import SideTable
from shimkit.patches.lightning._packages import FABRIC, wraps_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-resume-order",
    topic="resume",
    symptom="On several ranks, StatefulDataLoader(shuffle=True) resumes in another order, so rows "
    "are repeated and lost.",
    cause="DistributedSamplerWrapper does not pass on the state of the sampler that it wraps.",
    cure="Saves the state from which the sampler drew the epoch's order.",
    window=Window("2.2.0", fault_is_older=True),
    needs=("datasets", "torch", "torchdata"),
)


class _Order:
    drawn_from: Any = None  # The generator's state before its latest order.
    resumed_loader: Callable[[], Any] | None = None


_orders = SideTable(_Order)  # By the wrapper's list of indices.


def _order_of(loader: Any) -> _Order | None:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    is_wrapped = PATCH.is_applied and is_a(sampler, "DistributedSamplerWrapper")
    return _orders[sampler.dataset] if is_wrapped else None


def with_order(position: Position, loader: Any) -> Position:
    order = _order_of(loader)
    if order is None or order.drawn_from is None or "order" in position:
        return position
    position = position.copy()
    position["order"] = order.drawn_from
    return position


def restore_from(position: Position, loader: Any) -> None:
    if "order" in position and (order := _order_of(loader)):
        order.drawn_from, order.resumed_loader = position["order"].cpu(), weakref.ref(loader)


@wraps_in(FABRIC, PATCH, "utilities.distributed", "_DatasetSamplerWrapper.reset")
def draw_the_order(upstream: Upstream, self: Any) -> Any:
    generator: Any = getattr(self._sampler, "generator", None)
    order = _orders[self]
    if hasattr(generator, "get_state") and hasattr(generator, "manual_seed"):  # It is torch's.
        loader = order.resumed_loader() if order.resumed_loader else None
        # torchdata starts the sampler several times while it loads a state.
        if loader is not None and loader.next_iter_state is not None:
            generator.set_state(order.drawn_from)
        else:
            order.drawn_from, order.resumed_loader = generator.get_state(), None
    return upstream(self)


@PATCH.reproducer
def resume_a_shuffled_table() -> Seen:
    from shimkit._rigs.lightning_job import fabric_rows_of_a_shuffled_table

    whole, resumed = fabric_rows_of_a_shuffled_table()
    return Seen(resumed != whole, f"rank 0 resumes with rows {resumed[:3]}; next were {whole[:3]}")
