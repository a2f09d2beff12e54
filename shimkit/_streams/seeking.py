"""Lets a plain `DataLoader` over a stream go straight to a batch, and proves that it got there.

Its passes are read through an equivalent `StatefulDataLoader`. A bookmark holds a position a few
batches before the wanted one, and a checksum of each of those batches. A seek re-reads them, and
counts only if they match: a dataset's state may be incomplete, or its rows may have changed.
"""

import collections
import copy
import importlib.util
import itertools
import marshal
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypedDict

from shimkit._streams.loader_passes import discard, is_stream, streams_in
from shimkit._streams.loader_snapshots import INTERVAL, Snapshot, Snapshots
from shimkit._streams.loader_state import Position
from shimkit._streams.random_state import keeping_torch_generator

CHECKED_BATCHES = 8

_LOADER_OPTIONS = (
    "batch_size",
    "drop_last",
    "generator",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


class CannotSeekError(Exception):
    """Its message completes the sentence "It cannot seek, because ..."."""


class Bookmark(TypedDict):
    position: Position
    checksums: list[int]


class _Read(NamedTuple):
    batch_index: int
    before: Snapshot | None
    checksum: int


def obstacle(loader: Any) -> str:
    """Say why this loader cannot seek, or return an empty string."""
    dataset = loader.dataset
    if hasattr(loader, "state_dict"):
        return "the loader keeps a state of its own"
    if not (hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")):
        return f"the dataset ({type(dataset).__name__}) has no state_dict and load_state_dict"
    if importlib.util.find_spec("torchdata") is None:
        return "torchdata is not installed"
    if loader.num_workers and not getattr(loader, "in_order", True):
        return "the loader delivers its batches out of order"
    try:
        pickle.dumps(dataset.state_dict())
    except Exception as error:  # noqa: BLE001 - the job would not have asked for the state
        return f"the dataset's state cannot be saved ({error!r})"
    return ""


class SeekableReader:
    """Reads the passes of one loader, and can bookmark any of the last `reach` batches."""

    def __init__(self, loader: Any, reach: int) -> None:
        self._loader = loader
        self._reach = reach + CHECKED_BATCHES
        self._latest: Any = None
        self._has_loaded_state = False
        self._epoch = 0
        # One for each pass of this epoch: a callback may read the loader beside the trainer.
        self._histories: collections.deque[collections.deque[_Read]] = collections.deque()

    def read(self, epoch: int) -> Iterator[Any]:
        """Start a pass, with the same draws from the random generator as the loader's own."""
        if self._has_loaded_state:
            for stream in streams_in(self._loader.dataset):
                stream._starting_state_dict = None
        if self._latest is None or not self._loader.persistent_workers:
            self._latest = self._stateful(self._loader.dataset)
        return self._recorded(iter(self._latest), epoch, 0)

    def first_batches(self, count: int) -> list[Any]:
        with keeping_torch_generator():
            return [batch for _, batch in itertools.islice(self._stateful(self._spare()), count)]

    def bookmark(self, epoch: int, index: int) -> Bookmark | None:
        """Mark the point before batch `index` of the epoch, if that is within reach."""
        for history in self._histories if epoch == self._epoch else ():
            reads = [r for r in history if index - CHECKED_BATCHES <= r.batch_index < index]
            if len(reads) == CHECKED_BATCHES and (start := reads[0].before):
                return Bookmark(position=start.position(), checksums=[r.checksum for r in reads])
        return None

    def try_bookmark(self, bookmark: Bookmark, epoch: int, index: int) -> Callable[[], Any]:
        """Check a bookmark, and return what starts the pass there. `read` still starts at 0."""
        spare = self._spare()
        self._has_loaded_state = True
        batches = self._seek(spare, bookmark, epoch, index)
        if spare is self._loader.dataset:
            return lambda: batches
        return lambda: self._seek(self._loader.dataset, bookmark, epoch, index)

    def _seek(self, dataset: Any, bookmark: Bookmark, epoch: int, index: int) -> Iterator[Any]:
        try:
            stateful = self._stateful(dataset)
            stateful.load_state_dict(copy.deepcopy(bookmark["position"]["state"]))
            batches = iter(stateful)
            discard(batches, bookmark["position"]["skip"])
            recorded = self._recorded(batches, epoch, index - len(bookmark["checksums"]))
            history = self._histories[-1]
            discard(recorded, len(bookmark["checksums"]))
        except Exception as error:
            raise CannotSeekError(f"the saved position does not load ({error!r})") from error
        if [read.checksum for read in history] != bookmark["checksums"]:
            history.clear()
            raise CannotSeekError(
                "the rows at the saved position are not those that were trained on (the data has "
                "changed, the dataset's state is incomplete, or it transforms rows at random)"
            )
        return recorded

    def _spare(self) -> Any:
        """Return the dataset, or a copy where a trial read could not be undone."""
        dataset = self._loader.dataset
        if self._loader.num_workers or is_stream(dataset):
            return dataset
        try:
            return copy.deepcopy(dataset)
        except Exception as error:
            raise CannotSeekError(f"the dataset cannot be copied ({error!r})") from error

    def _stateful(self, dataset: Any) -> Any:
        from torchdata.stateful_dataloader import StatefulDataLoader

        options = {name: getattr(self._loader, name) for name in _LOADER_OPTIONS}
        collate = _CollateWithChecksum(self._loader.collate_fn, options["batch_size"] is not None)
        return StatefulDataLoader(
            dataset, collate_fn=collate, snapshot_every_n_steps=INTERVAL, **options
        )

    def _recorded(self, batches: Any, epoch: int, first_index: int) -> Iterator[Any]:
        if epoch != self._epoch:
            self._epoch = epoch
            self._histories.clear()
        self._histories.append(collections.deque(maxlen=self._reach))
        return _record(batches, self._histories[-1], first_index)


def _record(batches: Any, history: collections.deque[_Read], first_index: int) -> Iterator[Any]:
    snapshots = Snapshots()
    for index in itertools.count(first_index):
        before = snapshots.take(batches)
        try:
            checksum, batch = next(batches)
        except StopIteration:
            return
        history.append(_Read(index, before, checksum))
        yield batch
        del batch


class _CollateWithChecksum(NamedTuple):
    """Checks the first row of a batch, and before collating, which may mask tokens at random."""

    collate: Callable[[Any], Any]
    is_batched: bool

    def __call__(self, rows: Any) -> tuple[int, Any]:
        return _checksum(rows[0] if self.is_batched else rows, 0), self.collate(rows)


def _checksum(value: Any, running: int) -> int:
    """Take in plain data, arrays and tensors. Other objects, such as images, add nothing."""
    if isinstance(value, Mapping | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            running = _checksum(item, running)
        return running
    if hasattr(value, "flatten") and hasattr(value, "tolist"):
        value = value.flatten()
        value = value[:: len(value) // 256 + 1].tolist()
    try:
        return zlib.crc32(marshal.dumps(value, 2), running)  # Version 2 ignores object identity.
    except ValueError:
        return _checksum(tuple(value), running) if isinstance(value, list) else running
