"""Rebuilds the loader with which a rank of an earlier layout read its stream."""

import contextlib
import copy
import functools
import pickle
from typing import Any

from shimkit._loaders import torchdata_state
from shimkit._loaders.order import Draws
from shimkit._loaders.position import Layout, Place, Position
from shimkit._loaders.protocols import Loader
from shimkit._loaders.sources import ReplaySource, StateSource
from shimkit._loaders.splits import dataset_of
from shimkit._loaders.tracker import track
from shimkit._state.checksum import checksum
from shimkit._streams.readers import streams_in


def _pack(rows: Any) -> bytes:
    """Sent one by one, each row's tensors would cost an open file. A view takes its whole base."""
    import torch
    from torch.utils._pytree import tree_map_only

    return pickle.dumps(tree_map_only(torch.Tensor, torch.clone, rows))


def _as_they_are(rows: Any) -> Any:
    return rows


class OldReader:
    """Its rows come uncollated, by their slots. `saved` counts in batches of `old.slots`."""

    def __init__(
        self, loader: Loader, now: Layout, old: Layout, number: int, saved: Position, patch_id: str
    ) -> None:
        self._loader, self._now, self._old, self._number = loader, now, old, number
        self._saved, self._patch_id, self._size = saved, patch_id, old.slots
        self._held: dict[int, list[Any]] = {}  # By the number of the batch.
        self._batches: Any = None
        self._empty_slots = 0  # Of the latest batch.
        self._count = saved.rows // self._size
        self.length = saved.rows if saved.has_ended else None  # In slots, once that is known.

    def open(self, slot: int, reach: int) -> None:
        """Start just before `slot`, and be able to tell the position of `reach` slots ago."""
        if self.length is not None:
            return
        position = self._saved_moved_to(slot)
        self._twin = twin = self._new_loader(
            _pack if self._old.workers else _as_they_are,
            is_stateful=torchdata_state.is_stateful(self._loader),
        )
        if torchdata_state.is_stateful(twin):
            track(twin).reach = reach // self._size + 2
            twin.load_state_dict(copy.deepcopy(position.state) or {})
            track(twin).resume(StateSource(twin, position, self._patch_id))
        else:
            track(twin).resume(ReplaySource(twin, position, self._patch_id, lambda first: True))
        self._batches, self._count = iter(twin), position.rows // self._size

    def rows_in(self, slot: int) -> list[Any]:
        """Return the slot's row, or none."""
        index, offset = divmod(slot, self._size)
        self._read_up_to(index)
        rows = self._held.get(index, [])
        if self._old.readers == 1 and 0 < len(rows) <= offset:
            self._read_up_to(index + 1)  # To see whether these empty slots are the last.
        return rows[offset : offset + 1]

    def forget_before(self, slot: int) -> None:
        self._held = {i: rows for i, rows in self._held.items() if i >= slot // self._size}

    def position_before(self, slot: int) -> Position:
        if self._batches is None or not torchdata_state.is_stateful(self._twin):
            return self._saved
        place = Place(0, self._number, self._old._replace(batch_size=self._size))
        ahead, state = max(self._count - slot // self._size, 0), self._twin.state_dict()
        now = track(self._twin).position_before(
            self._twin, place, state, self._batches, ahead=ahead
        )
        if now.rows > slot:
            return self._saved
        fields = ("rows", "has_ended", "state", "rows_since_state")
        return self._saved._replace(**{name: getattr(now, name) for name in fields})

    def first_rows(self) -> list[Any]:
        twin = self._new_loader(_as_they_are, workers=0)
        with Draws(twin).undone():
            return self._listed(next(iter(twin), []))

    def begins_as_it_did(self) -> bool:
        if not self._can_be_tried():
            return False
        twin = self._new_loader(self._loader.collate_fn, is_trial=True)
        start = self._saved._replace(rows=0, has_ended=False)
        with Draws(twin).undone():
            track(twin).resume(ReplaySource(twin, start, self._patch_id))
            first = checksum(next(iter(twin), None))
        return first is not None and first == self._saved.first_batch

    def draws_new_data(self) -> bool:
        """Say whether two passes begin differently, so that there is no place to go back to."""
        if not self._can_be_tried():
            return True
        twin = self._new_loader(self._loader.collate_fn, workers=0, is_trial=True)
        with Draws(twin).undone():
            return checksum(next(iter(twin), None)) != checksum(next(iter(twin), None))

    def _can_be_tried(self) -> bool:
        """A dataset that holds a queue or an open file would lose the rows that a trial reads."""
        try:
            if not streams_in(self._loader.dataset):
                copy.deepcopy(self._loader.dataset)
        except Exception:  # noqa: BLE001 - a job need not copy its dataset
            return False
        return True

    def _saved_moved_to(self, slot: int) -> Position:
        saved = self._saved
        rows = max(slot - slot % self._size, saved.rows)
        since = rows - saved.rows + saved.rows_since_state if saved.state else rows
        return saved._replace(rows=rows, rows_since_state=since)

    def _read_up_to(self, index: int) -> None:
        while self.length is None and self._count <= index:
            try:
                rows = next(self._batches)
            except StopIteration:
                # Where every rank sees this one reader, all can leave out its last empty slots.
                empty = self._empty_slots if self._old.readers == 1 else 0
                self.length = self._batches._num_yielded * self._size - empty
                return
            self._held[self._count] = self._listed(
                pickle.loads(rows) if self._old.workers else rows
            )
            self._empty_slots = self._size - len(self._held[self._count])
            self._count += 1

    def _listed(self, batch: Any) -> list[Any]:
        return batch if self._loader.batch_size else [batch]

    def _new_loader(
        self,
        collate: Any,
        *,
        workers: int | None = None,
        is_stateful: bool = False,
        is_trial: bool = False,
    ) -> Any:
        import torch

        like, kind = self._loader, torch.utils.data.DataLoader
        workers = self._old.workers if workers is None else workers
        dataset, start = (
            dataset_of(self._number, self._old, like.dataset, self._now),
            like.worker_init_fn,
        )
        if is_trial:
            if not streams_in(dataset):  # Or it is a copy already.
                dataset = copy.deepcopy(dataset)
            with contextlib.suppress(Exception):  # It may hold a lock.
                collate = copy.deepcopy(collate)
        if isinstance(start, functools.partial):  # The trainers seed their workers by these.
            theirs = {"rank": self._number, "num_workers": workers}
            start = functools.partial(
                start, **{k: theirs[k] for k in theirs.keys() & start.keywords}
            )
        if is_stateful:
            from torchdata.stateful_dataloader import StatefulDataLoader

            kind = StatefulDataLoader
        return kind(
            dataset,
            batch_size=like.batch_size and self._size,
            drop_last=like.drop_last,
            collate_fn=collate,
            num_workers=workers,
            worker_init_fn=start,
            multiprocessing_context=like.multiprocessing_context if workers else None,
            generator=torch.Generator().manual_seed(self._number),
        )
