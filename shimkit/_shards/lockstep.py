"""Ends a pass on all ranks at the step where the first of them runs out of batches.

The ranks vote after each fetch. They do so on a Gloo group of their own, with a CPU tensor, so the
vote never waits for a GPU and never pairs with one of the job's collectives.
"""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Sized
from datetime import timedelta
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from shimkit._core.settings import is_strict, warn_once
from shimkit._shards import collectives
from shimkit._shards.loader_watch import cut_short
from shimkit._shards.message import name_ranks

Batch = TypeVar("Batch")

_NO_BATCH: Any = object()
# A peer may spend hours on an evaluation. One that hangs is ended by the job's own timeout.
_TIMEOUT = timedelta(days=1)
_vote_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # By default group.


class Lockstep(Generic[Batch]):
    """A loader whose passes end on all ranks together. All other attributes are the loader's."""

    __wrapped__: Any

    def __init__(self, loader: Iterable[Batch]) -> None:
        vars(self)["__wrapped__"] = loader

    def __iter__(self) -> Iterator[Batch]:
        loader: Iterable[Batch] = self.__wrapped__
        if not collectives.has_peers():
            return iter(loader)
        if reads_ahead_of_base(loader):
            return vote_below_read_ahead(loader, loader)
        return _vote_on_each(iter(loader), loader)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __bool__(self) -> bool:
        return True  # Or `if loader:` would ask a stream for its length.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `copy` and `pickle` must not find the loader's own hooks.
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)


class _StatefulLockstep(Lockstep[Batch]):
    """From Python 3.12, `isinstance(loader, Stateful)` does not go through `__getattr__`."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.load_state_dict(*args, **kwargs)


def lockstep(loader: Iterable[Batch]) -> Lockstep[Batch]:
    """Iterate `loader`, and end each pass on all ranks at the step where the first runs out.

    All ranks must iterate the result together. The longer shards' remaining batches go unread, and
    a warning says so once. Apply it last, after `Accelerator.prepare` or `setup_dataloaders`.
    Without a process group it changes nothing.
    """
    if isinstance(loader, Lockstep):
        return loader
    if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
        raise TypeError(f"lockstep() takes a loader or another iterable, not {loader!r}")
    is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return _StatefulLockstep(loader) if is_stateful else Lockstep(loader)


def reads_ahead_of_base(loader: Any) -> bool:
    """Say whether this is accelerate's loader of one rank's share, which wraps a base loader."""
    return any(kind.__name__ == "DataLoaderShard" for kind in type(loader).__mro__)


def all_have_a_batch(has_batch: bool, batches_so_far: int, loader: Any) -> bool:
    """Vote on whether the pass goes on. If it ends early on some ranks, say so once."""
    import torch
    import torch.distributed as dist

    group = _vote_group()
    votes = torch.tensor([int(has_batch)], device="cpu")
    dist.all_reduce(votes, group=group)
    if (ranks_with_a_batch := int(votes)) == group.size():
        return True
    if ranks_with_a_batch:
        length = max(_length_of(loader), batches_so_far + 1) if has_batch else batches_so_far
        _report(_gather(length), batches_so_far)
    return False


def shortest_length(length: int | None) -> int | None:
    """Return the least length of all ranks' loaders, or `length` if any of them has none."""
    lengths = _gather(-1 if length is None else length)
    if min(lengths) < 0:
        return length
    if min(lengths) < max(lengths):
        _report(lengths, min(lengths))
    return min(lengths)


def mark_finished(loader: Any) -> None:
    """Make a torchdata loader's state say that its pass is over, as on the rank that ran out."""
    iterator = getattr(getattr(loader, "_dataloader", loader), "_iterator", None)  # Under Fabric.
    if iterator is not None and hasattr(iterator, "_finished"):
        iterator._finished = True


def _vote_on_each(batches: Iterator[Batch], loader: Any) -> Iterator[Batch]:
    count = 0
    while True:
        batch = next(batches, _NO_BATCH)
        if not all_have_a_batch(batch is not _NO_BATCH, count, loader):
            mark_finished(loader)
            if isinstance(batches, Generator) and batches is not loader:
                cut_short(batches)
            return
        count += 1
        yield batch
        del batch  # A loader does not hold a batch while it loads the next.


def vote_below_read_ahead(loader: Any, batches: Iterable[Any]) -> Iterator[Any]:
    """Yield `batches`, a pass over accelerate's `loader`, with the vote on its base loader.

    accelerate flags its last batch, on which it syncs accumulated gradients: all must agree on it.
    """
    base = loader.base_dataloader
    shadowed = {name: value for name, value in vars(base).items() if name == "__iter__"}

    def restore() -> None:
        if vars(base).get("__iter__") is start_voting:
            del vars(base)["__iter__"]
            vars(base).update(shadowed)

    def start_voting() -> Iterator[Any]:
        restore()
        return _vote_on_each(base.__iter__(), base)

    # accelerate calls `base.__iter__()` by name, once, as its first batch is asked for.
    vars(base)["__iter__"] = start_voting
    try:
        batches = iter(batches)
        first = next(batches, _NO_BATCH)
    finally:
        restore()
    if first is not _NO_BATCH:
        yield first
        del first
        yield from batches


def _vote_group() -> Any:
    import torch.distributed as dist

    world = dist.group.WORLD
    if world not in _vote_groups:
        _vote_groups[world] = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        collectives.ignored_groups.add(_vote_groups[world])
    return _vote_groups[world]


def _gather(number: int) -> list[int]:
    import torch
    import torch.distributed as dist

    group = _vote_group()
    numbers = torch.zeros(group.size(), dtype=torch.int64, device="cpu")
    numbers[group.rank()] = number
    dist.all_reduce(numbers, group=group)
    return list(numbers.tolist())


def _length_of(loader: Any) -> int:
    if isinstance(loader, Sized):
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(loader)
    return 0


def _report(lengths: list[int], shortest: int) -> None:
    if collectives.rank_and_world_size()[0] != 0 and not is_strict():
        return
    short = [rank for rank, length in enumerate(lengths) if length == shortest]
    longer = [rank for rank, length in enumerate(lengths) if length > shortest]
    warn_once(
        f"Uneven shards: {name_ranks(short)} ran out after {shortest} batches, so the epoch ended "
        f"there on all ranks. The rest went unread on {name_ranks(longer)}: at least "
        f"{sum(lengths) - shortest * len(lengths)} more in all. To train on every row, give the "
        "ranks equal shares, or deal the files anew in each epoch with shuffle and set_epoch.",
        key="uneven epoch",
    )
