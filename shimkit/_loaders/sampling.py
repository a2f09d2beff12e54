"""Takes a map-style loader's samplers apart: one order for all ranks, and its sharing out."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from shimkit._loaders.order import samplers_of
from shimkit._loaders.position import Position, Sampling
from shimkit._loaders.protocols import Loader
from shimkit._streams.pipeline import is_a

_DISTRIBUTED = ("DistributedSampler", "DistributedSamplerWrapper", "StatefulDistributedSampler")
_PROGRESS = ("epoch", "yielded")
_LIBRARIES = (
    *("accelerate", "builtins", "lightning", "lightning_fabric", "pytorch_lightning"),
    *("torch", "torchdata", "transformers", "trl"),
)
_LAYOUT = ("batch_size", "num_samples", "rank", "replica", "shard", "total_size", "worker", "world")


class Samplers(NamedTuple):
    """From the inside out. Each but the first may be absent."""

    order: Any  # Yields rows, or else whole batches.
    distributed: Any  # torch's DistributedSampler
    batcher: Any  # torch's BatchSampler
    shard: Any  # accelerate's BatchSamplerShard

    def share_of(self, items: Sequence[Any]) -> Any:
        """Return this rank's batches of `items`, padded or cut as the whole order would be."""
        from torch.utils.data import BatchSampler, DistributedSampler

        batches: Any = items
        if (ours := self.distributed) is not None:
            share = DistributedSampler(
                items, ours.num_replicas, ours.rank, False, 0, ours.drop_last
            )
            batches = _Picked(items, share)
        if self.batcher is not None:
            batches = BatchSampler(batches, self.batcher.batch_size, self.batcher.drop_last)
        if self.shard is not None:
            batches, inner = copy.copy(self.shard), batches
            batches.batch_sampler = inner
        return batches


class _Picked:
    def __init__(self, items: Sequence[Any], places: Any) -> None:
        self._items, self._places = items, places

    def __iter__(self) -> Any:
        return map(self._items.__getitem__, self._places if self._items else ())

    def __len__(self) -> int:
        return len(self._places)


def samplers_in(loader: Loader) -> Samplers:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while is_a(sampler, "SkipBatchSampler"):
        sampler = sampler.batch_sampler
    shard = batcher = distributed = None
    if is_a(sampler, "BatchSamplerShard"):
        shard, sampler = sampler, sampler.batch_sampler
    if _is_torchs(sampler, ("BatchSampler",)):
        batcher, sampler = sampler, sampler.sampler
    if _is_torchs(sampler, _DISTRIBUTED):
        distributed = sampler
        is_wrapper = is_a(sampler, "DistributedSamplerWrapper")
        sampler = sampler.dataset._sampler if is_wrapper else range(len(sampler.dataset))
    if _is_torchs(sampler, ("SequentialSampler",)):
        sampler = range(len(sampler))
    return Samplers(sampler, distributed, batcher, shard)


def _is_torchs(sampler: Any, names: tuple[str, ...]) -> bool:
    """A subclass counts, unless it has an `__iter__` of its own."""
    maker = getattr(type(sampler), "__iter__", None)
    package = getattr(maker, "__module__", "").partition(".")[0]
    is_known = package in ("torch", "torchdata", "lightning", "lightning_fabric")
    return is_known and getattr(maker, "__qualname__", "").partition(".")[0] in names


def _is_jobs_own(sampler: Any) -> bool:
    return type(sampler).__module__.partition(".")[0] not in _LIBRARIES


def sampling_of(loader: Loader, *, may_count: bool = False) -> Sampling | None:
    """Describe the order well enough to draw it again under other samplers, if it has an end.

    A job's own sampler may find its length by running, and so shuffle the pass that is under way.
    """
    try:
        order, distributed, batcher, shard = samplers_in(loader)
        rows, is_own = len(loader.dataset), _is_jobs_own(order)
        length = len(order) if may_count or not is_own else None
    except Exception:  # noqa: BLE001 - the job need not have asked for a length
        return None
    kind = "own " * is_own + type(order).__name__
    ranks = 1 if distributed is None else distributed.num_replicas
    per_batch = (1 if batcher is None else batcher.batch_size) * ranks
    if shard is not None:
        ranks *= shard.num_processes
        per_batch *= 1 if shard.split_batches else shard.num_processes
    return Sampling(
        kind="RandomSampler" if _is_torchs(order, ("RandomSampler",)) else kind,
        settings=_numbers_of(order, but=_PROGRESS),
        distributed=_numbers_of(distributed),
        rows=rows,
        length=length,
        has_batches=batcher is None and loader.batch_sampler is not None,
        ranks=int(ranks),
        per_batch=int(per_batch),
    )


def numbers_in(loader: Loader) -> dict[str, Any]:
    """Return the numbers with which a job may skip by hand, such as an offset."""
    owners = [loader.dataset, *filter(_is_jobs_own, samplers_of(loader))]
    numbers = (_numbers_of(owner, but=("epoch",)).items() for owner in owners)
    return {f"{index}.{name}": n for index, each in enumerate(numbers) for name, n in each}


def is_same_data(saved: Position, loader: Loader) -> bool:
    """Equal indices prove nothing if the job has cut its dataset, or has put back its progress."""
    now = sampling_of(loader) if saved.sampling else None
    if now and saved.sampling and now["rows"] != saved.sampling["rows"]:
        return False
    return not saved.numbers or all(
        any(value == then.get(name) for then in saved.numbers)
        for name, value in numbers_in(loader).items()
        if name in saved.numbers[0] and not any(part in name for part in _LAYOUT)
    )


def _numbers_of(owner: Any, but: tuple[str, ...] = ()) -> dict[str, Any]:
    fields = getattr(owner, "__dict__", {}).items()
    numbers = {k: v for k, v in fields if type(v) in (bool, int, float) and v == v}  # Not NaN
    return {name: n for name, n in numbers.items() if not any(part in name for part in but)}
