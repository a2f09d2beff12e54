"""The parts of torch's and torchdata's loaders that this layer touches."""

from collections.abc import Iterator
from typing import Any, Protocol

from shimkit._streams.pipeline import State, is_a
from shimkit._streams.side_table import SideTable

_first_sizes: SideTable[list[Any]] = SideTable(list)  # By a job's own batch sampler.


class Batches(Protocol):
    """A loader's iterator."""

    _base_seed: int
    _index_sampler: Any
    _num_yielded: int
    _pin_memory: bool
    _sampler_iter: Iterator[Any]

    def __next__(self) -> Any: ...
    def __iter__(self) -> Iterator[Any]: ...


class StatefulBatches(Batches, Protocol):
    _finished: bool

    def state_dict(self) -> State: ...


class Loader(Protocol):
    batch_sampler: Any
    batch_size: int | None
    collate_fn: Any
    dataset: Any
    drop_last: bool
    generator: Any
    multiprocessing_context: Any
    num_workers: int
    persistent_workers: bool
    sampler: Any
    worker_init_fn: Any

    def __iter__(self) -> Iterator[Any]: ...
    def __len__(self) -> int: ...


class StatefulLoader(Loader, Protocol):
    _initial_iter_for_state_dict: bool
    _iterator: StatefulBatches | None
    next_iter_state: State | None

    def load_state_dict(self, state: State) -> None: ...
    def state_dict(self) -> State: ...


def is_plain(loader: object) -> bool:
    """Say whether it is torch's loader, with no passes or state of its own making."""
    makes_passes = getattr(getattr(type(loader), "__iter__", None), "__qualname__", "")
    is_torchs = makes_passes == "DataLoader.__iter__" and hasattr(loader, "_index_sampler")
    return is_torchs and not hasattr(loader, "state_dict")


def resumes_itself(loader: Loader) -> bool:
    """Say whether the dataset is MosaicML's or litdata's, which follow a change of layout."""
    kinds = ("StreamingDataset", "CombinedStreamingDataset", "ParallelStreamingDataset")
    dataset = loader.dataset
    return hasattr(dataset, "load_state_dict") and any(is_a(dataset, kind) for kind in kinds)


def reads_a_stream(loader: Loader) -> bool:
    return is_a(loader.dataset, "IterableDataset")


def batch_size_of(loader: Loader, unknown: int = 1) -> int:
    batches = loader.batch_sampler
    while hasattr(batches, "batch_sampler"):
        batches = batches.batch_sampler
    size = loader.batch_size or getattr(batches, "batch_size", None)
    if (
        not loader.batch_size
        and hasattr(batches, "__weakref__")
        and not is_a(batches, "BatchSampler")
    ):
        first = _first_sizes[batches]  # Its size may ramp up, which is no change of layout.
        first[:] = first or [size]
        size = first[0]
    return int(size) if size and hasattr(size, "__index__") else unknown
