"""Builds the user's stream for any rank, and reads it as batches of digests."""

import copy
import functools
import inspect
import itertools
import multiprocessing
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from shimkit._verify.digests import digest
from shimkit._verify.errors import CannotVerifyError


@dataclass(frozen=True)
class Batch:
    worker: int | None  # None in the main process.
    rows: tuple[bytes, ...]


def rows_of(batches: Iterable[Batch]) -> list[bytes]:
    return [row for batch in batches for row in batch.rows]


class Pipeline:
    """The user's `build`, with the job that it is for."""

    def __init__(
        self, build: Callable[..., Any], ranks: int, workers: int, batch_size: int
    ) -> None:
        self.ranks = ranks
        self._build = build
        self._takes_rank = _takes_rank(build)
        self._workers = workers
        self._batch_size = batch_size
        # `lambda: stream` gives one object each time, which must not keep what a reading did to it.
        self._is_shared = self._call(0, ranks) is self._call(0, ranks)

    def open(self, rank: int) -> "Reader":
        return Reader(self._stream(rank, self.ranks), self._workers, self._batch_size)

    def open_whole(self) -> "Reader":
        """Open `build(0, 1)` for one reader, so that nothing is split."""
        stream = self._stream(0, 1)
        if _is_loader(stream):
            stream.num_workers = min(stream.num_workers, 1)
            return Reader(stream, 0, self._batch_size)
        # A dataset of the user's own may count on being in a worker.
        return Reader(stream, 0 if _is_from_datasets(stream) else min(self._workers, 1), 1)

    def _call(self, rank: int, world_size: int) -> Any:
        return self._build(rank, world_size) if self._takes_rank else self._build()

    def _stream(self, rank: int, world_size: int) -> Any:
        stream = self._call(rank, world_size)
        if isinstance(stream, Mapping):
            names = ", ".join(map(repr, stream))
            raise CannotVerifyError(
                f"build returned a {type(stream).__name__}: pick one of {names}"
            )
        if isinstance(stream, str) or not (isinstance(stream, Iterable) or _is_dataset(stream)):
            what = "None" if stream is None else f"a {type(stream).__name__}"
            raise CannotVerifyError(f"build returned {what}, and not a dataset, loader or iterable")
        if self._is_shared:
            try:
                stream = copy.deepcopy(stream)
            except TypeError:
                raise CannotVerifyError("build has to make a new stream for each call") from None
        if self._takes_rank or world_size == 1:
            return stream
        if not _is_from_datasets(stream):
            raise CannotVerifyError(
                f"a {type(stream).__name__} cannot be split between ranks for you: give build the "
                "parameters (rank, world_size), and return that rank's stream"
            )
        from datasets.distributed import split_dataset_by_node

        return split_dataset_by_node(stream, rank, world_size)


class Reader:
    """One rank's stream, behind the workers that it would have in the job."""

    def __init__(self, stream: Any, workers: int, batch_size: int) -> None:
        self._batch_size = batch_size
        if _is_loader(stream) and workers not in (0, stream.num_workers):
            raise CannotVerifyError(
                f"build returned a loader with {stream.num_workers} workers of its own, so it "
                f"cannot be read with {workers}: leave the number of workers out"
            )
        self._source = (
            stream if _is_loader(stream) or not workers else _loader(stream, workers, batch_size)
        )
        if _is_loader(self._source):
            # Rows are compared before collation, where padding would make them depend on the batch.
            is_batched = self._source.batch_sampler is not None
            self._source.collate_fn = functools.partial(_digest_batch, is_batched=is_batched)
        holders = [
            stream,
            *(getattr(stream, name, None) for name in _EPOCH_HOLDERS if _is_loader(stream)),
        ]
        self._epoch_holders: list[Any] = [each for each in holders if hasattr(each, "set_epoch")]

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
        with warnings.catch_warnings():  # The job's machine is larger than this one.
            warnings.filterwarnings("ignore", _MANY_WORKERS)
            items = iter(self._source)
        if _is_loader(self._source):
            for item in items:  # A subclass may wrap what its collate function gives.
                yield item if isinstance(item, Batch) else Batch(None, (digest(item),))
        else:
            while rows := tuple(map(digest, itertools.islice(items, self._batch_size))):
                yield Batch(None, rows)


_EPOCH_HOLDERS = ("dataset", "sampler", "batch_sampler")
_MANY_WORKERS = "This DataLoader will create"


def _takes_rank(build: Callable[..., Any]) -> bool:
    if not callable(build):
        raise CannotVerifyError(
            f"build must be a function that makes the stream, and not a {type(build).__name__}"
        )
    signature = inspect.signature(build)

    def accepts(*arguments: int) -> bool:
        try:
            signature.bind(*arguments)
        except TypeError:
            return False
        return True

    # With defaults for both, only the name tells `(rank=0, world_size=1)` from `(path=..., n=...)`.
    if accepts(0, 1) and (not accepts() or "rank" in next(iter(signature.parameters))):
        return True
    if accepts():
        return False
    raise CannotVerifyError(f"build takes {signature}, where (rank, world_size) or () is needed")


def _is_instance(value: Any, module: str, *names: str) -> bool:
    """Ask without importing: what was never imported has no instances."""
    classes = [getattr(sys.modules.get(module), name, None) for name in names]
    return any(isinstance(each, type) and isinstance(value, each) for each in classes)


def _is_loader(stream: Any) -> bool:
    return _is_instance(stream, "torch.utils.data", "DataLoader")


def _is_dataset(stream: Any) -> bool:
    return _is_instance(stream, "torch.utils.data", "Dataset")


def _is_from_datasets(stream: Any) -> bool:
    return _is_instance(stream, "datasets", "IterableDataset", "Dataset")


def _loader(stream: Any, workers: int, batch_size: int) -> Any:
    if missing := [name for name in ("torch", "torchdata") if find_spec(name) is None]:
        raise CannotVerifyError(
            f"workers need {' and '.join(missing)}, from shimkit's `resume` extra"
        )
    from torchdata.stateful_dataloader import StatefulDataLoader

    if not (_is_dataset(stream) or _is_from_datasets(stream)):
        raise CannotVerifyError(
            f"workers need a torch or datasets dataset, and not a {type(stream).__name__}"
        )
    # A forked worker needs no pickled copy of the user's lambdas.
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() else None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f"{_MANY_WORKERS}|'set_vital'")
        return StatefulDataLoader(
            stream, batch_size=batch_size, num_workers=workers, multiprocessing_context=method
        )


def _digest_batch(rows: Any, *, is_batched: bool) -> Batch:
    from torch.utils.data import get_worker_info

    worker = get_worker_info()
    return Batch(worker.id if worker else None, tuple(map(digest, rows if is_batched else [rows])))
