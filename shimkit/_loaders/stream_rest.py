"""Finishes a stream's epoch on another layout, from the readers that began it.

Each rank rebuilds the few old readers that its share touches (`shares.py`), and makes batches of
its own size from their rows. The loader's own workers have nothing to do until the next epoch.
"""

import collections
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from shimkit._loaders.old_readers import OldReader
from shimkit._loaders.order import Draws
from shimkit._loaders.passes import Fetch, Pass
from shimkit._loaders.position import Layout, Place, Position, StreamOrigin
from shimkit._loaders.protocols import Batches, Loader
from shimkit._loaders.shares import Progress, Share
from shimkit._loaders.sources import Source

_READ_AHEAD = 3  # The most steps that a trainer with a stateful loader fetches before it trains.
_REMEMBERED_BATCHES = 1 << 16


class StreamRest(Source):
    def __init__(
        self,
        loader: Loader,
        place: Place,
        saved: Position,
        old: Layout,
        history: list[Progress],
        position_of: Callable[[int], Position],
        patch_id: str,
    ) -> None:
        self.loader, self.layout, self.old = loader, place.layout, old
        is_for_all = self.layout.split == "dispatch"
        self.share = Share(history, *((0, 1) if is_for_all else (place.rank, self.layout.ranks)))
        self.readers = {n: position_of(n) for n in self.share.needed_from(self.share.start)}
        origin = self.origin(self.share.start, self.readers)
        super().__init__(loader, saved._replace(rows=0, state=None, origin=origin), patch_id)
        self.repeats_the_pass, self._dealer = True, _Dealer(self)
        Draws(loader).set_streams(next(iter(self.readers.values())).order or {})

    def reader(self, number: int) -> OldReader:
        saved = self.readers[number]
        return OldReader(self.loader, self.layout, self.old, number, saved, self.patch_id)

    def origin(self, slot: int, readers: dict[int, Position]) -> StreamOrigin:
        return StreamOrigin(
            layout=self.old._asdict(),
            history=self.share.history,
            slots=slot,
            readers={str(number): each._asdict() for number, each in readers.items()},
        )

    def origin_after(self, batches: int) -> StreamOrigin:
        return self._dealer.origin_after(batches)

    def begin(self, this: Pass, batches: Batches) -> None:
        if not self.position.has_ended:
            self._dealer = dealer = _Dealer(self)
            this.order, this.indices = {}, iter(())
            this.fetch, this.origin_after = dealer.fetch, dealer.origin_after


class _Dealer:
    """One reading of a rank's share."""

    def __init__(self, rest: StreamRest) -> None:
        self._rest, self._share, self._size = rest, rest.share, rest.layout.batch_size
        self._readers: dict[int, OldReader] = {}
        self._slot, self._count = self._share.start, 0
        self._slots_after = collections.deque([self._slot], maxlen=_REMEMBERED_BATCHES)
        self._padding: Iterator[Any] | None = None
        layout, is_alone = rest.layout, self._share.ranks == 1
        self._drops = rest.loader.drop_last and is_alone
        self._pads_to_size = not is_alone and (rest.loader.drop_last or layout.split == "rows")
        # accelerate's dispatcher loses rows of a short batch, unless that is the last.
        self._closes_gaps = self._drops or (is_alone and layout.ranks > 1)
        self._reach = _READ_AHEAD * layout.ranks * self._size // rest.old.readers

    def fetch(self, upstream: Fetch, batches: Batches) -> Any:
        from torch.utils.data._utils.pin_memory import pin_memory

        if not (rows := self.next_rows()):
            return upstream(batches)  # It has no indices, and ends as any pass does.
        batches._num_yielded += 1
        loader = self._rest.loader
        batch = loader.collate_fn(rows if loader.batch_size else rows[0])
        return pin_memory(batch) if batches._pin_memory else batch

    def next_rows(self) -> list[Any]:
        """Return a batch's rows, or none at the end. Even readers give all ranks as many."""
        if not self._count:
            for number in sorted(self._share.readers()):
                self._reader(number)
        rows: list[Any] = []
        while not rows and not self._is_over():
            rows, slots = self._take_slots()
            if slots and self._share.ranks > 1:  # The peers may have rows for this step.
                rows += self._repeated((self._size if self._pads_to_size else 1) - len(rows))
        if not rows or (self._drops and len(rows) < self._size):
            return []
        self._count += 1
        self._slots_after.append(self._slot)
        for number, slot in self._share.needed_from(self._slot).items():
            if number in self._readers:
                self._readers[number].forget_before(slot)
        return rows

    def origin_after(self, batches: int) -> StreamOrigin:
        slot = self._slots_after[min(batches - self._count, 0) - 1]
        readers = dict(self._rest.readers)
        for number, first in self._share.needed_from(slot).items():
            if number in self._readers:
                readers[number] = self._readers[number].position_before(first)
        return self._rest.origin(slot, readers)

    def _take_slots(self) -> tuple[list[Any], int]:
        rows, slots = list[Any](), 0
        while slots < self._size and not self._is_over():
            number, at = self._share.locate(self._slot)
            reader = self._reader(number)
            rows += (found := reader.rows_in(at))
            slots += bool(found) or not (self._closes_gaps or self._is_past(reader))
            self._slot += 1
        return rows, slots

    def _reader(self, number: int) -> OldReader:
        if number not in self._readers:
            self._readers[number] = self._rest.reader(number)
            self._readers[number].open(self._share.needed_from(self._slot)[number], self._reach)
        return self._readers[number]

    def _is_past(self, reader: OldReader) -> bool:
        return reader.length is not None and self._slot >= self._share.length(reader.length)

    def _is_over(self) -> bool:
        return all(map(self._is_past, self._readers.values()))

    def _repeated(self, count: int) -> list[Any]:
        """Pad as the trainers do, with the first rows of the epoch."""
        if count <= 0:
            return []
        if self._padding is None:
            firsts = (reader.first_rows() for reader in self._readers.values())
            self._padding = itertools.cycle(next(filter(None, firsts), []))
        return [copy.deepcopy(row) for row in itertools.islice(self._padding, count)]
