"""What the guards need from `torch.distributed`. None of it communicates or touches a device.

Collectives pair up by order: a group's nth collective on one rank meets its nth on the others. Each
group counts them, so two ranks' counts show which of their calls belong together.
"""

import functools
import math
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any
from weakref import WeakSet, ref

Counts = dict[str, int]  # The collectives that a rank has issued, by the name of the group.

_C10D = "torch.distributed.distributed_c10d"
# How the methods of `ProcessGroup` begin that `torch.distributed`'s collectives end up in.
_METHODS = ("all", "barrier", "broadcast", "gather", "reduce", "scatter")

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
        self._c10d = sys.modules[_C10D]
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
        if not self.are_alive():
            raise RuntimeError("the process group is gone")
        return self._c10d._get_default_store()

    def counts(self) -> Counts:
        counts = {}
        for group, name in tuple(self._c10d._world.pg_names.items()):
            try:  # noqa: SIM105 - `suppress` would cost more than the call, three times a step
                counts[name] = group._get_sequence_number_for_group()
            except (RuntimeError, AttributeError):
                pass
        return counts

    def members(self) -> dict[str, list[int]]:
        """Return the ranks of each group in which the job itself can wait for a peer."""
        world = self._c10d._world
        return {
            name: sorted(world.pg_group_ranks[group])
            for group, name in tuple(world.pg_names.items())
            if group not in ignored_groups and len(world.pg_group_ranks.get(group, ())) > 1
        }

    def timeout(self) -> float:
        """Return the seconds after which a collective of the default group gives up, if known."""
        try:
            world = self._world()
            backend = world._get_backend(world._device_types[0])  # type: ignore[union-attr]
            return float(backend.options._timeout.total_seconds())
        except (RuntimeError, AttributeError, IndexError):
            return math.inf

    def name_of(self, group: Any) -> str:
        return str(self._c10d._world.pg_names.get(group, ""))


class Interceptor:
    """Calls `before(group, operation)` ahead of this thread's blocking collectives.

    It is installed only from the end of a pass to the next collective or step. It wraps the groups'
    methods, since `torch.compile` knows the functions of `torch.distributed` by their identity.
    """

    def __init__(self, before: Callable[[Any, str], None]) -> None:
        self._before = before
        self._thread = threading.get_ident()
        self._replaced: list[tuple[Any, str, Any, Any]] = []

    def install(self) -> None:
        import torch.distributed as dist

        if self._replaced:
            return
        targets = [
            (dist.ProcessGroup, n) for n in vars(dist.ProcessGroup) if n.startswith(_METHODS)
        ]
        # DDP broadcasts a model's buffers through this one, ahead of a forward pass.
        for owner, name in [*targets, (dist, "_broadcast_coalesced")]:
            if callable(upstream := getattr(owner, name, None)):
                wrapper = self._wrap(upstream)
                self._replaced.append((owner, name, vars(owner)[name], wrapper))
                setattr(owner, name, wrapper)

    def remove(self) -> None:
        while self._replaced:
            owner, name, original, wrapper = self._replaced.pop()
            if vars(owner)[name] is wrapper:
                setattr(owner, name, original)

    def _wrap(self, upstream: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if args and self._replaced and threading.get_ident() == self._thread:
                untraced(self._announce)(args[0])
            return upstream(*args, **kwargs)

        return wrapper

    def _announce(self, group: Any) -> None:
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_globals.get("__name__") != _C10D:
            frame = frame.f_back
        if not (frame and frame.f_locals.get("async_op")):
            self._before(group, frame.f_code.co_name if frame else "")


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile` out of `function`, whose counters would have it recompile each step."""
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo.disable(function) if dynamo else function


def operation_of(thread: int) -> str:
    """Name the function of `torch.distributed` that a thread is waiting in, if any."""
    frame = sys._current_frames().get(thread)
    return frame.f_code.co_name if frame and frame.f_globals.get("__name__") == _C10D else ""


@functools.cache
def track_joins() -> None:
    """Have DDP's `Join` say when it is in force, of which it keeps no record."""
    from torch.distributed.algorithms.join import Join

    enter, leave = Join.__enter__, Join.__exit__

    @functools.wraps(enter)
    def tracked_enter(self: Any) -> Any:
        if getattr(self, "_enable", True):
            _open_joins.add(self)
        return enter(self)  # type: ignore[no-untyped-call,unused-ignore]

    @functools.wraps(leave)
    def tracked_exit(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return leave(self, *args, **kwargs)
        finally:
            _open_joins.discard(self)

    Join.__enter__, Join.__exit__ = tracked_enter, tracked_exit  # type: ignore[method-assign,unused-ignore]


def is_inside_join() -> bool:
    return len(_open_joins) > 0
