"""Lets a plain `DataLoader` over a stream go straight to a batch, and proves that it got there.

Its passes are read through a copy that records (`recording.py`). A bookmark holds snapshots from a
few batches before the wanted one, and a checksum of each of the last of those batches. A seek reads
them again, and counts only if they match: a state may be incomplete, or the rows may have changed.
"""

import collections
import copy
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from shimkit._loaders.order import Draws
from shimkit._loaders.protocols import Loader, is_plain
from shimkit._loaders.recording import Note, Recorder, Snapshot, stateful_part
from shimkit._loaders.sources import discard
from shimkit._loaders.tracker import share_tracker
from shimkit._state.checksum import checksum
from shimkit._streams.readers import streams_in

CHECKED_BATCHES = 8


class CannotSeekError(Exception):
    """Its message completes the sentence "It cannot seek, because ..."."""


class Bookmark(TypedDict):
    index: int  # The batch of the pass that it leads to.
    snapshots: dict[int, Snapshot]  # By the worker.
    rounds: int  # Each worker's batches before its snapshot.
    batches: int  # Those of all workers.
    checksums: list[int | None]


def obstacle(loader: Loader) -> str:
    """Say why this loader cannot seek, or return an empty string."""
    dataset = stateful_part(loader.dataset)
    if not is_plain(loader):
        return "the loader keeps a state or makes its passes itself"
    if not (hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")):
        return f"the dataset ({type(dataset).__name__}) has no state_dict and load_state_dict"
    if loader.num_workers and not getattr(loader, "in_order", True):
        return "the loader delivers its batches out of order"
    return ""


class _Record:
    """The recent notes of one pass."""

    def __init__(self, reach: int, start: Bookmark | None = None) -> None:
        self.index = start["batches"] if start else 0  # Of the next batch.
        self.checksums: collections.deque[int | None] = collections.deque(maxlen=reach)
        self.obstacle = ""
        # By the round: each worker's snapshot, and the batches up to the round's end.
        self._rounds: dict[int, tuple[dict[int, bytes], int]] = {}
        if start:
            pickled = {worker: pickle.dumps(each) for worker, each in start["snapshots"].items()}
            self._rounds[start["rounds"]] = pickled, start["batches"]

    def add(self, note: Note) -> None:
        self.index += 1
        self.checksums.append(note.first_row)
        self.obstacle = self.obstacle or note.obstacle
        snapshots, _ = self._rounds.get(note.count, ({}, 0))
        self._rounds[note.count] = snapshots | {note.worker: note.snapshot}, self.index
        if not snapshots:  # The round before is over.
            whole = {n: each for n, each in self._rounds.items() if all(each[0].values())}
            old = [n for n, (_, end) in whole.items() if end < self.index - len(self.checksums)]
            keep = {n for n in whole if n >= max(old, default=0)} | {note.count}
            self._rounds = {n: self._rounds[n] for n in keep}

    def bookmark(self, index: int) -> Bookmark | None:
        if self.obstacle:
            raise CannotSeekError(self.obstacle)
        first = index - CHECKED_BATCHES
        offset = first - (self.index - len(self.checksums))
        rounds = [
            n for n, (each, end) in self._rounds.items() if end <= first and all(each.values())
        ]
        if offset < 0 or index > self.index or not rounds:
            return None
        snapshots, end = self._rounds[max(rounds)]
        return Bookmark(
            index=index,
            snapshots={worker: pickle.loads(each) for worker, each in snapshots.items()},
            rounds=max(rounds),
            batches=end,
            checksums=list(self.checksums)[offset : offset + CHECKED_BATCHES],
        )

    def follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        for note, batch in batches:
            if note:
                self.add(note)
                yield batch
            del batch  # A loader does not hold a batch while it loads the next.


class Seeker:
    """Reads the passes of one loader, and can bookmark any of the last `reach` batches."""

    def __init__(self, reach: int) -> None:
        self._reach = reach + CHECKED_BATCHES
        self._lasting: Any = None  # The copy whose workers go on from pass to pass.
        self._epoch = 0
        # One for each pass of this epoch: a callback may read the loader beside the trainer.
        self._records: list[_Record] = []
        self._loaded: list[Any] = []  # The streams that have been given a snapshot.

    def read(self, loader: Loader, epoch: int, *, lasts: bool) -> Iterator[Any]:
        """Start a pass, just as the loader itself would. One that only skips does not last."""
        self._forget_loaded_states()
        twin = self._lasting if lasts else None
        if twin is None:
            twin = _twin(loader, Recorder(loader))
        if lasts and loader.persistent_workers:
            self._lasting = twin
            twin.collate_fn.passes += 1
        share_tracker(loader, twin)
        return self._keep(_Record(self._reach), epoch).follow(iter(twin))

    def bookmark(self, epoch: int, index: int) -> Bookmark | None:
        """Mark the point before batch `index` of the epoch, if that is within reach."""
        records = self._records if epoch == self._epoch else []
        return next(filter(None, (each.bookmark(index) for each in records)), None)

    def first_batches(self, loader: Loader, count: int) -> list[Any]:
        return list(itertools.islice(_copy(loader, dataset=_spare(loader)), count))

    def try_bookmark(
        self, loader: Loader, mark: Bookmark, epoch: int
    ) -> Callable[[], Iterator[Any]]:
        """Check a bookmark, and return what starts the pass there. A trial leaves no trace."""
        spare = _spare(loader)
        self._loaded = streams_in(loader.dataset)
        try:
            with Draws(loader).undone():
                record, batches = self._seek(_copy(loader, dataset=spare), mark)
                if spare is not loader.dataset and _stays_at_its_state(spare, _spare(loader)):
                    raise CannotSeekError("the dataset would begin later epochs at that position")
        except CannotSeekError:
            self._forget_loaded_states()
            raise

        def start() -> Iterator[Any]:
            with Draws(loader).undone():  # Trainer is about to load the job's random state.
                kept, rest = (
                    (record, batches) if spare is loader.dataset else self._seek(loader, mark)
                )
            self._keep(kept, epoch)
            return rest

        return start

    def _seek(self, loader: Loader, mark: Bookmark) -> tuple[_Record, Iterator[Any]]:
        import torch

        record = _Record(self._reach, mark)
        try:
            recorder = Recorder(_copy(loader), mark["snapshots"], mark["rounds"])
            twin = _twin(_copy(loader), recorder)
            if not loader.num_workers:
                twin.generator = torch.Generator()  # Its seed is no draw of the saved job's.
                recorder.load()
            discard(batches := record.follow(iter(twin)), mark["index"] - mark["batches"])
        except Exception as error:
            raise CannotSeekError(f"the saved position does not load ({error!r})") from error
        if list(record.checksums)[-CHECKED_BATCHES:] != mark["checksums"]:
            raise CannotSeekError(
                "the rows at the saved position are not those that were trained on (the data has "
                "changed, the dataset's state is incomplete, or it transforms rows at random)"
            )
        return record, batches

    def _keep(self, record: _Record, epoch: int) -> _Record:
        self._records = [*self._records[:1], record] if epoch == self._epoch else [record]
        self._epoch = epoch
        return record

    def _forget_loaded_states(self) -> None:
        while self._loaded:
            self._loaded.pop()._starting_state_dict = None


def _copy(loader: Loader, **changes: Any) -> Any:
    """A loader refuses ordinary assignments. The copy is for one pass, unless told otherwise."""
    duplicate = copy.copy(loader)
    vars(duplicate).update({"persistent_workers": False, "_iterator": None} | changes)
    return duplicate


def _twin(loader: Loader, recorder: Recorder) -> Any:
    return _copy(
        loader,
        dataset=recorder.dataset,
        collate_fn=recorder,
        worker_init_fn=recorder.start_worker,
        persistent_workers=loader.persistent_workers,
    )


def _stays_at_its_state(loaded: Any, fresh: Any) -> bool:
    def first_row(dataset: Any) -> int | None:
        return checksum(next(iter(stateful_part(dataset)), None))

    return (row := first_row(loaded)) == first_row(loaded) and row != first_row(fresh)


def _spare(loader: Loader) -> Any:
    """Return the dataset, or a copy where a trial read could not be undone."""
    dataset = loader.dataset
    if loader.num_workers or streams_in(dataset) == [stateful_part(dataset)]:
        return dataset
    try:
        return copy.deepcopy(dataset)
    except Exception as error:
        raise CannotSeekError(f"the dataset cannot be copied ({error!r})") from error
