"""Takes snapshots of a stream where it is read, which may be in a loader's worker.

A `Recorder` is a loader's `collate_fn`, and sends a `Note` along with each batch. Each worker takes
its snapshots at the same counts of its own batches, so together they describe the start of a round.
"""

import copy
import itertools
import pickle
from collections.abc import Iterator
from typing import Any, TypedDict

from shimkit._loaders.protocols import Loader
from shimkit._loaders.snapshots import interval_for
from shimkit._state.checksum import checksum
from shimkit._state.fingerprint import fingerprint
from shimkit._state.random_state import capture_random_state, restore_random_state
from shimkit._streams.pipeline import State, is_a, steps
from shimkit._streams.readers import streams_in

_FUNCTIONS = ("function", "fn_kwargs", "generate_examples_fn")


class Snapshot(TypedDict):
    dataset: Any
    random: State


class Note:
    """Not a tuple, so that the loader's pinning of memory leaves it alone."""

    def __init__(self, worker: int, count: int, first_row: int | None) -> None:
        self.worker, self.count, self.first_row = worker, count, first_row
        self.snapshot = b""  # Pickled: tensors and open files do not cross a queue well.
        self.obstacle = ""


def stateful_part(dataset: Any) -> Any:
    """accelerate's shard holds no row between two batches, so the state is its dataset's."""
    return dataset.dataset if is_a(dataset, "IterableDatasetShard") else dataset


class Recorder:
    """With `snapshots`, by worker, the pass goes on from there. A worker without one had ended."""

    def __init__(
        self, loader: Loader, snapshots: dict[int, Snapshot] | None = None, rounds: int = 0
    ) -> None:
        import torch

        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._start_worker = getattr(loader, "worker_init_fn", None)
        self._is_batched = loader.batch_sampler is not None
        # Workers that last are not told when a pass begins.
        self.passes = torch.zeros((), dtype=torch.int64, device="cpu")
        if loader.persistent_workers:
            self.passes.share_memory_()
        self._snapshots, self._pass, self._count, self._worker = snapshots, 0, rounds, 0
        self._stream = stateful_part(self.dataset)
        # A power of two, so that the workers' snapshots keep falling into the same rounds.
        self._turns = 1 << max(loader.num_workers - 1, 0).bit_length()
        self._interval, self._obstacle = max(interval_for(0) // self._turns, 2), ""
        self._fingerprint: int | None = None
        self._primed: Snapshot | None = None
        if snapshots is not None and self._stream is not self.dataset:
            self.dataset = copy.copy(self.dataset)

    def start_worker(self, worker: int) -> None:
        self._worker = worker
        if self._start_worker:
            self._start_worker(worker)
        self.load()

    def load(self) -> None:
        if not (snapshot := (self._snapshots or {}).get(self._worker)):
            return
        if self._stream is self.dataset:
            self._stream.load_state_dict(copy.deepcopy(snapshot["dataset"]))
            restore_random_state(snapshot["random"], None)
        else:
            self.dataset.dataset, self._primed = _Primed(self.dataset, snapshot), snapshot

    def __call__(self, rows: Any) -> tuple[Note | None, Any]:
        if self._snapshots is not None and self._worker not in self._snapshots:
            raise StopIteration
        if self._primed:
            self._primed = None
            return None, None
        if self._pass != (now := int(self.passes)):
            self._pass, self._count = now, 0
        self._count += 1
        # Before collating, which may mask tokens at random.
        note = Note(self._worker, self._count, checksum(rows[0] if self._is_batched else rows))
        batch = self._collate(rows)
        if not self._obstacle and (self._fingerprint is None or self._count % self._interval == 0):
            try:
                note.snapshot = self._snapshot()
            except Exception as error:  # noqa: BLE001 - the job would not have asked for the state
                self._obstacle = f"the dataset's state cannot be saved ({error!r})"
        note.obstacle = self._obstacle
        return note, batch

    def _snapshot(self) -> bytes:
        nodes = [step for each in streams_in(self._stream) for step in steps(each._ex_iterable)]
        functions = [getattr(node, name, None) for node in nodes for name in _FUNCTIONS]
        # After the first batch, so that what is set up on first use is no change.
        before, self._fingerprint = self._fingerprint, fingerprint(self._collate, functions)
        if before is None:
            return b""
        if before != self._fingerprint:
            self._obstacle = "the collator or a function of the stream keeps a state of its own"
            return b""
        snapshot = Snapshot(dataset=self._stream.state_dict(), random=capture_random_state(None))
        pickled = pickle.dumps(snapshot)
        self._interval = max(interval_for(len(pickled)) // self._turns, 2)
        return pickled


class _Primed:
    """Gives accelerate's shard the first batch, from which it pads the last, and then goes on."""

    def __init__(self, shard: Any, snapshot: Snapshot) -> None:
        self._stream, self._snapshot = shard.dataset, snapshot
        self._rows = shard.batch_size * (1 if shard.split_batches else shard.num_processes)

    def __iter__(self) -> Iterator[Any]:
        yield from list(itertools.islice(self._stream, self._rows))
        self._stream.load_state_dict(copy.deepcopy(self._snapshot["dataset"]))
        restore_random_state(self._snapshot["random"], None)
        yield from self._stream

    def __len__(self) -> int:
        return len(self._stream)
