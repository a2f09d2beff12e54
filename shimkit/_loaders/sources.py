"""How each kind of loader gets back to a position.

A stateful loader loads its state, a sampler skips indices, and anything else replays. The last two
skip only on evidence that the data has started over: many jobs see to that themselves.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from shimkit._loaders import torchdata_state
from shimkit._loaders.messages import Report, is_first_process, log, warn_of_rows
from shimkit._loaders.order import WORKER_SEED, Draws
from shimkit._loaders.passes import Fetch, Pass
from shimkit._loaders.position import Position, StreamOrigin, TableOrigin
from shimkit._loaders.protocols import (
    Batches,
    Loader,
    StatefulLoader,
    batch_size_of,
    reads_a_stream,
)
from shimkit._state.checksum import checksum
from shimkit._streams.pipeline import is_a
from shimkit._streams.readers import drop_lost_positions

_SECONDS_BETWEEN_REPORTS = 10
_LONGER_THAN_A_PEEK = 3
BY_ITS_STATE = "by seeking to the loader's saved state"

# Given the checksum of a pass's first batch, says whether to skip to the position.
Evidence = Callable[[int | None], bool]


def discard(batches: Iterator[Any], count: int) -> None:
    next(itertools.islice(batches, count, count), None)


class Source:
    """Takes a loader nowhere: its pass had ended, or the job has yet to say that it goes on."""

    length: int | None = None  # The batches of the pass, if the loader would say another number.
    repeats_the_pass = False
    report = Report()
    worker_seed: int | None = None

    def __init__(self, loader: Loader, position: Position, patch_id: str) -> None:
        self.position, self.patch_id = position, patch_id
        self.batches = position.rows // batch_size_of(loader)
        drop_lost_positions(loader.dataset)
        if position.has_ended:
            self.end_pass(loader)

    def end_pass(self, loader: Loader) -> None:
        """Say that the trainer had left the saved pass, whatever remained of it."""
        self.position = self.position._replace(has_ended=True)
        Draws(loader).catch_up(self.position.next_order or {})
        self.report.say_nothing_is_left(self.patch_id)

    def say_what_is_known(self) -> None:
        """Report the resume, unless the way back depends on what the job does next."""
        if self.position.has_ended or not (self.position.rows or self.position.origin):
            self.report.say_nothing_is_left(self.patch_id)

    def origin_after(self, batches: int) -> TableOrigin | StreamOrigin | None:
        """In the rest of an epoch of another layout, say how to go on after so many batches."""
        return self.position.origin

    def begin(self, this: Pass, batches: Batches) -> None:
        """Run as the pass begins, before it has drawn an index."""

    def fetch(self, this: Pass, upstream: Fetch, batches: Batches) -> Any:
        """Return the pass's next batch."""
        if this.reads == _LONGER_THAN_A_PEEK:
            self.report.say(self.patch_id, "with a new pass, as the job has asked for no skip")
        is_first = this.is_stream and this.order is None
        return this.draw_first(upstream, batches) if is_first else upstream(batches)


class _Repeating(Source):
    """Goes through the saved pass again. Without `evidence`, the trainer does the skipping."""

    def __init__(
        self, loader: Loader, position: Position, patch_id: str, evidence: Evidence | None = None
    ) -> None:
        super().__init__(loader, position, patch_id)
        self._evidence, self._order = evidence, position.order or {}
        self.repeats_the_pass = WORKER_SEED in self._order
        self.worker_seed = self._order.get(WORKER_SEED) if reads_a_stream(loader) else None
        Draws(loader).set_streams(self._order)

    def begin(self, this: Pass, batches: Batches) -> None:
        this.fetched = self.batches
        if self._order:
            this.order, this.first_batch = self._order, self.position.first_batch

    def _batches_to_skip(self, this: Pass, first: list[Any]) -> int:
        is_stream, saved = this.is_stream, self.position.first_batch
        is_checked = saved is not None and self.report.is_same_layout
        if self._evidence or is_checked:
            this.first_batch = checksum(first[0]) if first else None
        if self._evidence and not self._evidence(this.first_batch):
            self.report.say_data_differs(self.patch_id)
            return 0
        how = f"by replaying {self.batches:,} batches" if is_stream else "by skipping their indices"
        if saved is None or not (self._evidence or is_checked):
            self.report.say(self.patch_id, how + " in the saved order" * bool(self._order))
        elif this.first_batch == saved:
            self.report.say(self.patch_id, how, "the epoch's first batch")
        else:
            self.report.say(self.patch_id, f"{how}, though the data does not begin as it did then")
            sampling = self.position.sampling
            if sampling and not sampling["settings"].get("replacement") and is_first_process():
                warn_of_rows(
                    self.patch_id,
                    "The saved epoch's order has not come again, so rows of this epoch may be "
                    "repeated or lost. Unless the dataset has changed, have the sampler shuffle a "
                    "copy of its indices, with a global generator or one that it keeps.",
                )
        return self.batches if self._evidence else 0


class SamplerSource(_Repeating):
    """Draws the saved order of a map-style dataset again, and skips indices. It loads no row."""

    def begin(self, this: Pass, batches: Batches) -> None:
        super().begin(this, batches)
        if not (self._evidence or this.is_stream or self.position.state):
            this.skipped = self.batches
        if this.is_stream or not self._order:
            self.report.say(self.patch_id, "by skipping their indices")
            return
        # We stand in for the sampler inside accelerate's skip, and inside torchdata's state.
        outer = batches._index_sampler
        owner, name = batches, "_index_sampler"
        if is_a(outer, "SkipBatchSampler"):
            owner, name = outer, "batch_sampler"
        elif type(outer).__module__.startswith("torchdata.") and hasattr(outer, "sampler"):
            owner, name = outer, "sampler"
        sampler = getattr(owner, name)

        def indices() -> Iterator[Any]:
            with this.draws.repeating(self._order, self.position.next_order):
                drawn = iter(sampler)
                first = list(itertools.islice(drawn, 1))
                drawn = itertools.chain(first, drawn)
                if name != "sampler" and (skip := self._batches_to_skip(this, first)):
                    discard(drawn, skip)
                    this.skipped = skip
            yield from drawn

        setattr(owner, name, _StandIn(owner, name, indices))
        if name != "sampler":
            batches._sampler_iter = iter(batches._index_sampler)


class _StandIn:
    """Takes a sampler's place until its first index is asked for. torchdata starts it thrice."""

    def __init__(self, owner: object, name: str, indices: Callable[[], Iterator[Any]]) -> None:
        self._sampler, self._indices = getattr(owner, name), indices
        self._place = [(owner, name)]  # Emptied, or it would keep the iterator's workers alive.

    def __iter__(self) -> Iterator[Any]:
        if not self._place:
            yield from self._sampler
            return
        setattr(*self._place.pop(), self._sampler)
        yield from self._indices()

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)


class ReplaySource(_Repeating):
    """Reads a stream again from the start of its pass, with the saved job's random draws."""

    def begin(self, this: Pass, batches: Batches) -> None:
        super().begin(this, batches)
        self._repeating, self._reported_at = contextlib.ExitStack(), time.monotonic()

    def fetch(self, this: Pass, upstream: Fetch, batches: Batches) -> Any:
        if this.reads and batches._num_yielded >= self.batches:
            return upstream(batches)
        try:
            batch = (
                self._replay(upstream, batches)
                if this.reads
                else self._start(this, upstream, batches)
            )
        except BaseException:
            self._repeating.close()
            raise
        if self._evidence or batches._num_yielded >= self.batches:
            self._repeating.close()
        return batch

    def _start(self, this: Pass, upstream: Fetch, batches: Batches) -> Any:
        repeating = this.draws.repeating(self._order, self.position.next_order)
        to_restore = self._repeating.enter_context(repeating)
        try:
            batch = super().fetch(this, upstream, batches)
        except StopIteration:
            self._batches_to_skip(this, [])  # The other ranks may be waiting for this one's word.
            raise
        after_first = this.draws.now()

        @self._repeating.callback
        def leave_the_streams_generators() -> None:
            """A stream that draws all along goes on from its own last draw."""
            for name in this.draws.changed_since(after_first):
                to_restore.pop(name, None)

        skip = self._batches_to_skip(this, [batch])
        for _ in range(skip):
            batch = self._replay(upstream, batches)
        if self._evidence:
            self.batches = skip
        return batch

    def _replay(self, upstream: Fetch, batches: Batches) -> Any:
        if time.monotonic() - self._reported_at >= _SECONDS_BETWEEN_REPORTS and is_first_process():
            self._reported_at = time.monotonic()
            log(self.patch_id, f"Replayed {batches._num_yielded} of {self.batches} batches.")
        return upstream(batches)


class StateSource(SamplerSource):
    """Follows a stateful loader that has just loaded `position`. See `torchdata-resumed-pass`."""

    def __init__(self, loader: StatefulLoader, position: Position, patch_id: str) -> None:
        epochs = torchdata_state.stream_epochs_in(loader.next_iter_state or {})
        Draws(loader).set_stream_epochs(epochs)
        if position.state is None:
            loader.next_iter_state = None
        # A subclass may have passed on a copy.
        super().__init__(loader, position._replace(state=loader.next_iter_state), patch_id)

    def say_what_is_known(self) -> None:
        super().say_what_is_known()
        self.report.say(self.patch_id, BY_ITS_STATE if self.position.state else "by replaying them")
