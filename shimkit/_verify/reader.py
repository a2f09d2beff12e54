"""Reads one rank's stream as batches of digests, and saves and loads its state."""

import functools
import itertools
import multiprocessing
import pickle
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from shimkit._verify import kinds
from shimkit._verify.deadline import NoRowInTime, deadline
from shimkit._verify.digests import digest
from shimkit._verify.errors import CannotVerifyError

# The job's machine is larger than this one, and torchdata calls what torch has deprecated.
IDLE_WARNINGS = "This DataLoader will create|'set_vital'"


@dataclass(frozen=True)
class Batch:
    worker: int | None  # None in the main process.
    rows: tuple[bytes, ...]


def rows_of(batches: Iterable[Batch]) -> list[bytes]:
    return [row for batch in batches for row in batch.rows]


class Reader:
    """One rank's stream, behind the workers that it would have in the job.

    Without `shows_rows`, a wrapper works on its loader's batches, so each counts as one row.
    """

    def __init__(self, stream: Any, workers: int, batch_size: int, *, shows_rows: bool) -> None:
        self._source, loader = stream, kinds.inner_loader(stream)
        if loader is None and workers:
            self._source = loader = _loader(stream, workers, batch_size)
        elif loader is not None and workers not in (0, loader.num_workers):
            raise CannotVerifyError(
                f"build returned a loader with {loader.num_workers} workers of its own, so it "
                f"cannot be read with {workers}: leave the number of workers out"
            )
        self._gives_batches = loader is not None and shows_rows
        self._batch_size = batch_size if loader is None else 1
        if self._gives_batches:
            _digest_before_collation(loader)
        holders = kinds.parts_of(stream) if loader is not None else [stream]
        self._epoch_holders = [each for each in holders if hasattr(each, "set_epoch")]

    @property
    def has_epochs(self) -> bool:
        return bool(self._epoch_holders)

    @property
    def has_state(self) -> bool:
        return hasattr(self._source, "state_dict") and hasattr(self._source, "load_state_dict")

    def set_epoch(self, epoch: int) -> None:
        for holder in self._epoch_holders:
            holder.set_epoch(epoch)

    def save(self) -> bytes:
        return pickle.dumps(self._source.state_dict())

    def load(self, state: bytes) -> None:
        self._source.load_state_dict(pickle.loads(state))

    def batches(self) -> Iterator[Batch]:
        source = self._source
        if not isinstance(source, Iterable):  # Python would index it on past its length.
            source = map(source.__getitem__, range(len(source)))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", IDLE_WARNINGS)
            items = iter(source)
        if self._gives_batches:
            yield from items
        else:
            while rows := tuple(map(digest, itertools.islice(items, self._batch_size))):
                yield Batch(None, rows)


def passes_batches_on(wrapper: Any, timeout: int) -> bool:
    """Say whether a loader, or its wrapper, hands on whatever is collated without using it."""
    try:
        with deadline(timeout):
            first = next(Reader(wrapper, 0, 1, shows_rows=True).batches(), Batch(None, ()))
    except (Exception, NoRowInTime):  # noqa: BLE001 - a fault of its own will come again
        return False
    return isinstance(first, Batch)


def as_loader(stream: Any, workers: int, batch_size: int) -> Any:
    """Return torch's or torchdata's own loader over `stream`, with batches of digests, or None."""
    if kinds.is_torch_dataset(stream) or kinds.is_from_datasets(stream):
        stream = _loader(stream, workers, batch_size)
    if kinds.inner_loader(stream) is not stream:
        return None
    _digest_before_collation(stream)
    return stream


def _digest_before_collation(loader: Any) -> None:
    """After it, padding would make a row depend on the rest of its batch."""
    is_batched = loader.batch_sampler is not None
    loader.collate_fn = functools.partial(_digest_batch, is_batched=is_batched)
    # Asking a new StatefulDataLoader for its state, as accelerate does, has already started a pass.
    if getattr(loader, "_initial_iter_for_state_dict", False):
        loader._iterator, loader._initial_iter_for_state_dict = None, False


def _loader(stream: Any, workers: int, batch_size: int) -> Any:
    if missing := [name for name in ("torch", "torchdata") if find_spec(name) is None]:
        raise CannotVerifyError(
            f"workers need {' and '.join(missing)}, from shimkit's `resume` extra"
        )
    from torchdata.stateful_dataloader import StatefulDataLoader

    if not (kinds.is_torch_dataset(stream) or kinds.is_from_datasets(stream)):
        raise CannotVerifyError(
            f"workers need a torch or datasets dataset, and not a {type(stream).__name__}"
        )
    # A forked worker needs no pickled copy of the user's lambdas.
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() and workers else None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", IDLE_WARNINGS)
        return StatefulDataLoader(
            stream, batch_size=batch_size, num_workers=workers, multiprocessing_context=method
        )


def _digest_batch(rows: Any, *, is_batched: bool) -> Batch:
    from torch.utils.data import get_worker_info

    worker = get_worker_info()
    return Batch(worker.id if worker else None, tuple(map(digest, rows if is_batched else [rows])))
