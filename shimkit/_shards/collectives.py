"""What the guards need from `torch.distributed`. None of it communicates or touches a device.

Collectives pair up by order: a group's nth collective on one rank meets its nth on the others. Each
group counts them, so two ranks' counts show which of their calls belong together.
"""

import contextlib
import os
import sys
from datetime import timedelta
from typing import Any, cast
from weakref import WeakSet, ref

from shimkit._core.patch import Patch, Upstream

Counts = dict[str, int]  # The collectives that a rank has issued, by the name of the group.

C10D = "torch.distributed.distributed_c10d"

ignored_groups: WeakSet[Any] = WeakSet()
_open_joins: WeakSet[Any] = WeakSet()


def has_peers() -> bool:
    dist: Any = sys.modules.get("torch.distributed")
    return (
        bool(dist and dist.is_available() and dist.is_initialized()) and dist.get_world_size() > 1
    )


def rank_and_world_size() -> tuple[int, int]:
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


class Groups:
    """This rank's process groups. It keeps none of them alive, nor their store."""

    def __init__(self) -> None:
        self._c10d = sys.modules[C10D]
        world = self._c10d.GroupMember.WORLD
        self.rank, self.world_size = rank_and_world_size()
        self.world: str = self._c10d._world.pg_names[world]
        self._world, self._pid = ref(world), os.getpid()

    @classmethod
    def find(cls) -> "Groups | None":
        """Return None without peers, or if the backend does not count its collectives."""
        groups = cls() if has_peers() else None
        return groups if groups and groups.world in groups.counts() else None

    def are_alive(self) -> bool:
        world = self._c10d.GroupMember.WORLD
        return world is not None and world is self._world() and os.getpid() == self._pid

    def store(self) -> Any:
        return self._c10d._get_default_store()

    def counts(self) -> Counts:
        counts = {}
        for group, name in tuple(self._c10d._world.pg_names.items()):
            try:
                counts[name] = group._get_sequence_number_for_group()
            except (RuntimeError, AttributeError):
                # As with "cpu:gloo", a group may have no default backend.
                with contextlib.suppress(RuntimeError, AttributeError, IndexError):
                    counts[name] = _backend_of(group)._get_sequence_number_for_group()
        return counts

    def members(self) -> dict[str, list[int]]:
        """Return the ranks of each group in which the job itself can wait for a peer."""
        world = self._c10d._world
        return {
            name: sorted(world.pg_group_ranks[group])
            for group, name in tuple(world.pg_names.items())
            if group not in ignored_groups and len(world.pg_group_ranks.get(group, ())) > 1
        }

    def timeout(self) -> timedelta | None:
        """Return the time after which a collective of the default group gives up, if known."""
        with contextlib.suppress(RuntimeError, AttributeError, IndexError):
            return cast(timedelta, _backend_of(self._world()).options._timeout)
        return None

    def name_of(self, group: Any) -> str:
        return str(self._c10d._world.pg_names.get(group, ""))


def _backend_of(group: Any) -> Any:
    return group._get_backend(group._device_types[0])


def track_joins(patch: Patch) -> None:
    """Have DDP's `Join` say when it is in force, of which it keeps no record."""
    patch.wraps("torch.distributed.algorithms.join", "Join.__enter__")(_enter_join)
    patch.wraps("torch.distributed.algorithms.join", "Join.__exit__")(_leave_join)


def is_inside_join() -> bool:
    return len(_open_joins) > 0


def _enter_join(upstream: Upstream, self: Any) -> Any:
    if getattr(self, "_enable", True):
        _open_joins.add(self)
    return upstream(self)


def _leave_join(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return upstream(self, *args, **kwargs)
    finally:
        _open_joins.discard(self)
