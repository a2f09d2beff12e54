"""Ends a pass on all ranks at the step where the first of them runs out of batches.

The ranks vote after each fetch. They do so on a Gloo group of their own, with a CPU tensor, so the
vote never waits for a GPU and never pairs with one of the job's collectives.
"""

import contextlib
import copy
from collections.abc import Generator, Iterable, Iterator, Sized
from typing import Any
from weakref import WeakKeyDictionary

import wrapt

from shimkit._core.patch import Upstream
from shimkit._core.registry import is_applied
from shimkit._core.settings import is_strict, warn_once
from shimkit._core.temporary import temporarily
from shimkit._loaders.tracker import end_pass
from shimkit._shards import collectives
from shimkit._shards.loader_watch import NO_BATCH
from shimkit._shards.message import name_ranks
from shimkit._streams.used_states import forget_all

_vote_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # By default group.


class Lockstep(wrapt.ObjectProxy):  # type: ignore[misc,type-arg,unused-ignore]
    """A loader whose passes end on all ranks together. All other attributes are the loader's."""

    @property  # type: ignore[misc,unused-ignore]
    def __class__(self) -> Any:
        return type(self)  # A library that took it for a `DataLoader` would build it anew.

    def __iter__(self) -> Iterator[Any]:
        return in_lockstep(self.__wrapped__, "shimkit.lockstep")

    def __bool__(self) -> bool:
        return True  # Or `if loader:` would ask a stream for its length.

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return lockstep, (self.__wrapped__,)

    def __copy__(self) -> "Lockstep":
        return lockstep(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Lockstep":
        return lockstep(copy.deepcopy(self.__wrapped__, memo))


class _StatefulLockstep(Lockstep):
    """From Python 3.12, `isinstance(loader, Stateful)` does not go through `__getattr__`."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.load_state_dict(*args, **kwargs)


def lockstep(loader: Iterable[Any]) -> Lockstep:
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


def in_lockstep(loader: Iterable[Any], voter: str) -> Iterator[Any]:
    """Begin a pass. Here and below, `voter` is what messages call the vote's owner: a patch id."""
    if not collectives.has_peers():
        return iter(loader)
    if reads_ahead_of_base(loader):
        return vote_below_read_ahead(loader, loader, voter)
    return _vote_on_each(iter(loader), loader, voter)


def reads_ahead_of_base(loader: Any) -> bool:
    """Say whether this is accelerate's loader of one rank's share, which wraps a base loader."""
    return any(kind.__name__ == "DataLoaderShard" for kind in type(loader).__mro__)


def all_have_a_batch(has_batch: bool, batches_so_far: int, loader: Any, voter: str) -> bool:
    """Vote on whether the pass goes on. If it ends early on some ranks, say so once."""
    import torch
    import torch.distributed as dist

    group = _vote_group(voter)
    votes = torch.tensor([int(has_batch)], device="cpu")
    dist.all_reduce(votes, group=group)
    if (ranks_with_a_batch := int(votes)) == group.size():
        return True
    if ranks_with_a_batch:
        length = max(_length_of(loader), batches_so_far + 1) if has_batch else batches_so_far
        _report(_gather(length, voter), batches_so_far, voter)
    return False


def shortest_length(length: int | None, voter: str) -> int | None:
    """Return the least length of all ranks' loaders, or `length` if any of them has none."""
    lengths = _gather(-1 if length is None else length, voter)
    if min(lengths) < 0:
        return length
    if min(lengths) < max(lengths):
        _report(lengths, min(lengths), voter)
    return min(lengths)


def mark_finished(loader: Any) -> None:
    """Leave a loader as on the rank that ran out: its pass is over, and a loaded state used up."""
    loader = getattr(loader, "_dataloader", loader)  # Under Fabric.
    iterator = getattr(loader, "_iterator", None)
    if iterator is not None and hasattr(iterator, "_finished"):
        iterator._finished = True
    end_pass(loader)
    if is_applied("datasets-resume-once"):
        forget_all(getattr(loader, "dataset", loader))


def _vote_on_each(batches: Iterator[Any], loader: Any, voter: str) -> Iterator[Any]:
    count = 0
    while True:
        batch = next(batches, NO_BATCH)
        if not all_have_a_batch(batch is not NO_BATCH, count, loader, voter):
            mark_finished(loader)
            if isinstance(batches, Generator) and batches is not loader:
                batches.close()
            return
        count += 1
        yield batch
        del batch  # A loader does not hold a batch while it loads the next.


def vote_below_read_ahead(loader: Any, batches: Iterable[Any], voter: str) -> Iterator[Any]:
    """Yield `batches`, a pass over accelerate's `loader`, with the vote on its base loader.

    accelerate flags its last batch, on which it syncs accumulated gradients: all must agree on it.
    """
    base = loader.base_dataloader

    def start_voting(upstream: Upstream) -> Iterator[Any]:
        return _vote_on_each(upstream(), base, voter)

    # accelerate calls `base.__iter__()` by name, once, as its first batch is asked for.
    with temporarily(base, "__iter__", start_voting, once=True):
        batches = iter(batches)
        first = next(batches, NO_BATCH)
    if first is not NO_BATCH:
        yield first
        del first
        yield from batches


def _vote_group(voter: str) -> Any:
    import torch.distributed as dist

    world = dist.group.WORLD
    if world not in _vote_groups:
        timeout = collectives.Groups().timeout()
        try:
            _vote_groups[world] = dist.new_group(backend="gloo", timeout=timeout)
        except RuntimeError as error:
            raise RuntimeError(
                f"{voter} votes on a Gloo group of its own, which could not connect the ranks. Set "
                "GLOO_SOCKET_IFNAME to a network interface on which they reach each other, such as "
                f"eth0, and have every rank begin the pass. Gloo said: {error}"
            ) from error
        collectives.ignored_groups.add(_vote_groups[world])
    return _vote_groups[world]


def _gather(number: int, voter: str) -> list[int]:
    import torch
    import torch.distributed as dist

    group = _vote_group(voter)
    numbers = torch.zeros(group.size(), dtype=torch.int64, device="cpu")
    numbers[group.rank()] = number
    dist.all_reduce(numbers, group=group)
    return list(numbers.tolist())


def _length_of(loader: Any) -> int:
    if isinstance(loader, Sized):
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(loader)
    return 0


def _report(lengths: list[int], shortest: int, voter: str) -> None:
    if collectives.rank_and_world_size()[0] != 0 and not is_strict():
        return
    short = [rank for rank, length in enumerate(lengths) if length == shortest]
    longer = [rank for rank, length in enumerate(lengths) if length > shortest]
    warn_once(
        f"Uneven shards: {name_ranks(short)} ran out after {shortest} batches, so the epoch ended "
        f"there on all ranks. The rest went unread on {name_ranks(longer)}: at least "
        f"{sum(lengths) - shortest * len(lengths)} more in all. To train on every row, give the "
        "ranks equal shares, or deal the files anew in each epoch with shuffle and set_epoch. "
        f"({voter})",
        key="uneven epoch",
    )
