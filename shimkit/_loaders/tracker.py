"""One tracker for each loader: it follows the passes, and hands out or restores a position.

It alone knows of batches that were read ahead, of a peek at the data, and of the one resumed pass.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from shimkit._core.patch import Patch, Upstream
from shimkit._loaders import torchdata_state
from shimkit._loaders.messages import Report
from shimkit._loaders.order import Draws, has_only_reseeded, without_globals
from shimkit._loaders.passes import Pass
from shimkit._loaders.position import Order, Place, Position
from shimkit._loaders.protocols import Batches, Loader, batch_size_of, reads_a_stream
from shimkit._loaders.sampling import numbers_in, sampling_of
from shimkit._loaders.snapshots import Snapshots
from shimkit._loaders.sources import Source
from shimkit._streams.pipeline import State
from shimkit._streams.side_table import SideTable

_TORCH = "torch.utils.data.dataloader"
_clock = itertools.count(1)


class Tracker:
    def __init__(self) -> None:
        self.reach = 0  # The batches by which a stateful loader may be ahead of its trainer.
        self.epoch: int | None = None  # For an adapter to keep, if its trainer does not save it.
        self.extras: dict[str, Any] = {}  # What patches add to a position, by their ids.
        self.source: Source | None = None  # Until the resumed pass is over.
        self.report = Report()
        self.resumes_any_pass = True  # An adapter that can tell its trainer's passes clears it.
        self._first_numbers: dict[str, Any] | None = None
        self._has_resumed = False
        self._peek = 0
        self._passes: list[Pass] = []
        self._resumed: Pass | None = None
        self._is_loading = False

    def resume(self, source: Source | None, *, peek: int = 0) -> None:
        """Have the next pass go on from a position, and the one after it be whole.

        A pass that is dropped after at most `peek` batches was only a look at the data.
        """
        self.source, self._peek, self._resumed = source, peek, None
        if source:
            position, self._passes, source.report = source.position, [], self.report
            self.epoch, self.extras = position.epoch, dict(position.extras)
            self._has_resumed |= bool(position.order or position.state)
            source.say_what_is_known()

    @property
    def is_resuming(self) -> bool:
        """Say whether a pass that begins now is the saved one."""
        last = self._resumed
        return bool(self.source and (not last or (last.reads <= self._peek and not last.has_ended)))

    @property
    def loaded(self) -> Position | None:
        """Return the position that was loaded, until the job has read on from it."""
        last = self._resumed
        is_unread = self.is_resuming and (not last or not last.reads or last.was_dropped)
        return self.source.position if self.source and is_unread else None

    @property
    def current(self) -> Pass | None:
        """Return the job's pass. A callback may have taken a few batches from another since."""
        return max(self._passes, key=lambda p: (not p.was_dropped, p.last_read), default=None)

    def position(
        self, loader: Loader, place: Place, state: State | None = None, this: Pass | None = None
    ) -> Position:
        """Return where the loader is. `state` is what a stateful one says of that."""
        this, size = this or self.current, place.layout.batch_size
        position = self.loaded or Position(state=state)
        if not self.loaded:
            if state:
                rows = torchdata_state.batches_in(state) * size
                position = position._replace(rows=rows, has_ended=state[torchdata_state.FINISHED])
            elif this:
                position = position._replace(rows=this.fetched * size, has_ended=this.has_ended)
            if this and not (state and torchdata_state.has_sampler_state(state)):
                position = position._replace(
                    first_batch=this.first_batch,
                    order=this.order,
                    next_order=Draws(loader).for_the_next_pass(),
                    numbers=this.numbers,
                )
            position = _with_origin(position, this, size)
        sampling = None if reads_a_stream(loader) else sampling_of(loader)
        position = position._replace(epoch=self.epoch, extras=dict(self.extras), sampling=sampling)
        return position._replace(process=place.process, rank=place.rank)

    def position_before(
        self, loader: Loader, place: Place, state: State | None, batches: object, *, ahead: int
    ) -> Position:
        """Return the position before the last `ahead` batches of the iterator `batches`."""
        this = pass_of(batches)
        position, size = self.position(loader, place, state, this), place.layout.batch_size
        if this is None or self.loaded:
            return position
        count = max(this.fetched - ahead, 0)
        if state is None or this.origin_after:
            position = position._replace(rows=count * size, has_ended=this.has_ended and not ahead)
            return _with_origin(position, this, size)
        is_there = position.rows == count * size and not this.is_fetching
        if is_there or not (earlier := this.snapshots and this.snapshots.before(count)):
            return position
        return position._replace(
            rows=count * size,
            has_ended=False,
            state=state | earlier[0],  # A snapshot lacks any keys that a subclass adds.
            rows_since_state=earlier[1] * size,
        )

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Goes around the batches that a stateful loader reads to get to its position."""
        self._is_loading = True
        try:
            yield
        finally:
            self._is_loading = False

    def _begin(self, loader: Loader, batches: Batches, start: Callable[[], None]) -> None:
        if not self.is_resuming:
            self.source = None
        draws, source, numbers = Draws(loader), self._source_for(batches), numbers_in(loader)
        self._first_numbers = self._first_numbers or numbers
        batch_size_of(loader)  # Before a sampler changes it.
        drawn = _start(draws, start, source)
        has_snapshots = self.reach and torchdata_state.is_stateful(loader)
        snapshots = Snapshots(self.reach) if has_snapshots else None
        known = [self._first_numbers, numbers]
        this = Pass(weakref.ref(batches), reads_a_stream(loader), draws, drawn, snapshots, known)
        this.last_read, current = next(_clock), self.current
        alive = [p for p in self._passes if p.iterator() is not None or p is current]
        self._passes = [*(p for p in alive if p.iterator() is not batches), this]
        _passes[batches][:] = [(self, this)]
        if source:
            self._resumed, this.fetch = this, functools.partial(source.fetch, this)
            source.begin(this, batches)
        if this.is_stream and not loader.num_workers:
            next_order = source.position.next_order if source else None
            _about_to_open[loader.dataset][:] = [functools.partial(this.open, next_order)]

    def _source_for(self, batches: Batches) -> Source | None:
        is_again = self._resumed and self._resumed.iterator() is batches  # Its workers last.
        return self.source if self.is_resuming and (self.resumes_any_pass or is_again) else None

    def _seed_workers(self, loader: Loader, batches: Batches, start: Callable[[], None]) -> None:
        source = self._source_for(batches)
        if (
            self._has_resumed
            and loader.persistent_workers
            and not (source and source.repeats_the_pass)
        ):
            with Draws(loader).undone():  # The saved job drew this seed, for workers that last.
                start()
        else:
            _start(Draws(loader), start, source)
        if source and source.worker_seed is not None:
            batches._base_seed = source.worker_seed

    def _fetch(self, this: Pass, upstream: Upstream, batches: Any) -> Any:
        if self._is_loading:
            return upstream(batches)
        if this.snapshots and not this.origin_after:
            this.snapshots.take(batches)
        this.is_fetching, this.last_read = True, next(_clock)
        try:
            if this.fetch:
                batch = this.fetch(upstream, batches)
            elif this.is_stream and this.order is None:
                batch = this.draw_first(upstream, batches)
            else:
                batch = upstream(batches)
        except StopIteration:
            this.has_ended, this.is_fetching = True, False
            raise
        finally:
            this.reads += 1
        this.fetched, this.is_fetching = batches._num_yielded + this.skipped, False
        return batch


def _start(draws: Draws, start: Callable[[], None], source: Source | None) -> Order:
    """Return what `start` has drawn from. Undo the draws that the saved job had made already."""
    before, is_behind = draws.now(), source and has_only_reseeded(source.position.next_order)
    start()
    drawn = draws.changed_since(before)
    if source and source.repeats_the_pass:
        draws.set(without_globals(drawn) if is_behind else drawn)
    return drawn


def _with_origin(position: Position, this: Pass | None, batch_size: int) -> Position:
    if not (this and this.origin_after):
        return position
    return position._replace(state=None, origin=this.origin_after(position.rows // batch_size))


_trackers: SideTable[list[Tracker]] = SideTable(lambda: [Tracker()])  # By the loader.
_passes: SideTable[list[tuple[Tracker, Pass]]] = SideTable(list)  # By the iterator.
_about_to_open: SideTable[list[Callable[[Callable[[], None]], None]]] = SideTable(
    list
)  # By dataset.
rest_lengths: SideTable[list[int]] = SideTable(list)  # By the loader.


def track(loader: object) -> Tracker:
    """Return a loader's tracker. It sees the passes that begin after the first such call."""
    return _trackers[loader][0]


def is_tracked(loader: object) -> bool:
    return bool(_trackers.get(loader))


def share_tracker(loader: object, stand_in: object) -> None:
    """Count the passes of `stand_in`, such as the rest of an epoch, as those of `loader`."""
    _trackers[stand_in][0] = track(loader)


def end_pass(loader: object) -> None:
    """Count a pass that was cut short as over. A short resumed one would pass for a peek."""
    if (known := _trackers.get(loader)) and (this := known[0].current):
        this.has_ended = True


def pass_of(batches: object) -> Pass | None:
    known = _passes.get(batches)
    return known[0][1] if known else None


def follow_passes(patch: Patch) -> None:
    """Declare the wrappers through which the trackers see. They run once for all such patches."""
    patch.wraps(_TORCH, "_BaseDataLoaderIter.__init__")(_make_iterator)
    patch.wraps(_TORCH, "_BaseDataLoaderIter._reset")(_start_workers)
    patch.wraps("torch.utils.data._utils.fetch", "_IterableDatasetFetcher.__init__")(_open_stream)
    patch.wraps(_TORCH, "_BaseDataLoaderIter._next_index")(_next_indices)
    patch.wraps(_TORCH, "_BaseDataLoaderIter.__next__")(_next_batch)


def length_of_the_rest(upstream: Upstream, self: Loader) -> int:
    """Wraps `DataLoader.__len__`, for the loader that finishes an epoch of another layout."""
    return int(lengths[0] if (lengths := rest_lengths.get(self)) else upstream(self))


def _make_iterator(upstream: Upstream, self: Batches, loader: Loader) -> None:
    # A stateful loader may begin a pass before any trainer has seen it.
    if not (_trackers.get(loader) or torchdata_state.is_stateful(loader)):
        upstream(self, loader)
    elif loader.num_workers:
        track(loader)._seed_workers(loader, self, lambda: upstream(self, loader))
    else:
        track(loader)._begin(loader, self, lambda: upstream(self, loader))


def _start_workers(upstream: Upstream, self: Batches, loader: Loader, *a: Any, **k: Any) -> None:
    if _trackers.get(loader):
        track(loader)._begin(loader, self, lambda: upstream(self, loader, *a, **k))
    else:
        upstream(self, loader, *a, **k)


def _open_stream(upstream: Upstream, self: object, dataset: object, *a: Any, **k: Any) -> None:
    if waiting := _about_to_open.get(dataset):
        waiting.pop()(lambda: upstream(self, dataset, *a, **k))
    else:
        upstream(self, dataset, *a, **k)


def _next_indices(upstream: Upstream, self: Batches) -> Any:
    this = pass_of(self)
    if this and this.indices is not None:
        return next(this.indices)
    is_first = this and this.order is None and not this.is_stream
    return this.draw_first(upstream, self) if this and is_first else upstream(self)


def _next_batch(upstream: Upstream, self: Batches) -> Any:
    if known := _passes.get(self):
        tracker, this = known[0]
        return tracker._fetch(this, upstream, self)
    return upstream(self)
