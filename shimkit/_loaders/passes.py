"""What is known of one pass over a loader."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from shimkit._loaders.order import AT_START, WORKER_SEED, Draws, without_globals
from shimkit._loaders.position import Order, StreamOrigin, TableOrigin
from shimkit._loaders.protocols import Batches
from shimkit._loaders.snapshots import Snapshots
from shimkit._state.checksum import checksum

Fetch = Callable[[Batches], Any]


@dataclass(eq=False)
class Pass:
    iterator: "weakref.ref[Batches]"
    is_stream: bool
    draws: Draws
    drawn_at_start: Order  # What the making of the iterator has drawn from.
    snapshots: Snapshots | None
    numbers: list[dict[str, Any]]
    order: Order | None = None  # Known from the first draw on. Empty if that was not seen.
    drawn_by_iter: Order | None = None
    first_batch: int | None = None
    fetched: int = 0  # In this pass, also before a resume.
    skipped: int = 0  # Those of them that the iterator has not counted.
    reads: int = 0  # The times that this process has asked for a batch.
    last_read: int = 0  # Says which of several passes was read last.
    fetch: Callable[[Fetch, Batches], Any] | None = None  # Its source's, if it is a resumed one.
    is_fetching: bool = False
    has_ended: bool = False
    # In the rest of an epoch that began on another layout: what stands in for the sampler, and
    # what gives a position after so many batches.
    indices: Iterator[Any] | None = None
    origin_after: Callable[[int], TableOrigin | StreamOrigin] | None = None

    def open(self, next_order: Order | None, call_iter: Callable[[], None]) -> None:
        """A stream's `__iter__` may draw its order at once. Note that, or repeat it."""
        if self.order and (saved := self.order.get(AT_START)):
            with self.draws.repeating(saved, next_order):
                call_iter()
        else:
            before = self.draws.now()
            call_iter()
            self.drawn_by_iter = self.draws.changed_since(before)

    def draw_first(self, fetch: Fetch, batches: Batches) -> Any:
        """Fetch the first indices, or a stream's first batch, and note what they came from."""
        before = self.draws.now()
        self.order = without_globals(before) | self.drawn_at_start
        first = fetch(batches)
        self.order |= self.draws.changed_since(before) | {WORKER_SEED: batches._base_seed}
        if self.is_stream:
            self.order |= self.draws.stream_seeds() | {AT_START: self.drawn_by_iter}
        self.first_batch = None if self.skipped else checksum(first)
        return first

    @property
    def was_dropped(self) -> bool:
        return self.iterator() is None and not self.has_ended
