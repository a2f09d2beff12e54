"""Tells what kind of thing a stream is, and what it holds, without importing any library."""

import sys
from collections.abc import Iterator
from typing import Any


def _is_instance(value: Any, module: str, *names: str) -> bool:
    """What was never imported has no instances."""
    classes = [getattr(sys.modules.get(module), name, None) for name in names]
    return any(isinstance(each, type) and isinstance(value, each) for each in classes)


def is_loader(stream: Any) -> bool:
    return _is_instance(stream, "torch.utils.data", "DataLoader")


def is_torch_dataset(stream: Any) -> bool:
    return _is_instance(stream, "torch.utils.data", "Dataset")


def is_from_datasets(stream: Any) -> bool:
    return _is_instance(stream, "datasets", "IterableDataset", "Dataset")


def is_distributed_sampler(sampler: Any) -> bool:
    return _is_instance(sampler, "torch.utils.data", "DistributedSampler")


def parts_of(stream: Any, depth: int = 4) -> Iterator[Any]:
    """Yield `stream`, and the loaders, datasets and samplers that it holds, outermost first."""
    yield stream
    if depth and not is_from_datasets(stream):
        for value in list(getattr(stream, "__dict__", {}).values()):
            if hasattr(type(value), "__iter__") and hasattr(value, "__dict__"):
                yield from parts_of(value, depth - 1)


def inner_loader(stream: Any) -> Any:
    """Return the loader that does the reading, which accelerate or the user may have wrapped."""
    loaders = list(filter(is_loader, parts_of(stream)))
    return loaders[-1] if loaders else None
