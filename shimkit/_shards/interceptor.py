"""Tells a guard of each collective that is called from Python, just before it is issued.

It wraps the groups' methods, since `torch.compile` knows the functions of `torch.distributed` by
their identity.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from shimkit._core.hook import is_being_imported
from shimkit._core.patch import Upstream
from shimkit._core.temporary import temporarily
from shimkit._shards.collectives import C10D

Listener = Callable[[Any, str], None]  # It is given the group, and the kind of collective.

# How the methods of `ProcessGroup` begin that `torch.distributed`'s collectives end up in.
_METHODS = ("all", "_allgather", "barrier", "broadcast", "gather", "reduce", "_reduce", "scatter")
# FSDP gathers its weights as a loop gathers a metric: only the size tells the two apart.
_SIZED = ("_allgather_base", "all_gather_single")
# A `DTensor` issues its collectives from C++, as in `full_tensor()` or a gradient norm.
_PLACEMENTS = "torch.distributed.tensor.placement_types"
_PLACEMENT_METHODS = (("Shard", "_to_replicate_tensor"), ("Partial", "_reduce_value"))
_DYNAMO = "torch._dynamo"
_BUFFER_BROADCAST = "_broadcast_coalesced"  # DDP's. It always waits.
# Their functions wait for the collective that they issue, unless they are told not to.
_WAITING_MODULES = (C10D, "torch.distributed.tensor._redistribute")


def optional_modules() -> tuple[Any, Any]:
    """Return the parts of torch that a job may import at any time. `intercepting` needs to begin
    anew once it has."""
    dynamo, placements = (sys.modules.get(name) for name in (_DYNAMO, _PLACEMENTS))
    return None if is_being_imported(dynamo) else dynamo, placements


@contextlib.contextmanager
def intercepting(listener: Listener) -> Iterator[None]:
    """Only this thread's collectives are reported."""
    import torch.distributed as dist

    thread = threading.get_ident()
    dynamo, placements = optional_modules()

    methods = {
        name: _named_caller(name, getattr(dist.ProcessGroup, name))
        for name in vars(dist.ProcessGroup)
        if name.startswith(_METHODS)
    }

    def of_group(name: str, upstream: Upstream, /, *args: Any, **kwargs: Any) -> Any:
        if args and threading.get_ident() == thread:
            is_sized = name in _SIZED and len(args) > 1
            listener(args[0], f"{name} of {args[1].numel()}" if is_sized else name)
        return methods.get(name, upstream)(*args, **kwargs)

    def of_mesh(name: str, upstream: Upstream, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 3 and threading.get_ident() == thread and not _is_traced(args[1]):
            listener(args[2].get_group(args[3]), name)
        return upstream(*args, **kwargs)

    targets: list[tuple[Any, str, Upstream]] = [(dist.ProcessGroup, n, of_group) for n in methods]
    targets.append((dist, _BUFFER_BROADCAST, of_group))
    for kind, name in _PLACEMENT_METHODS:
        targets.append((getattr(placements, kind, None), name, of_mesh))
    with contextlib.ExitStack() as stack:
        for owner, name, fix in targets:
            if callable(getattr(owner, name, None)):
                named = functools.partial(dynamo.disable(fix) if dynamo else fix, name)
                stack.enter_context(temporarily(owner, name, named))
                if dynamo:  # Or it compiles the wrapper anew for each shape, after a graph break.
                    wrapper = vars(owner)[name]
                    wrapper.__code__ = wrapper.__code__.replace()  # All patches share the first.
                    dynamo.eval_frame.skip_code(wrapper.__code__)
        yield


def _named_caller(name: str, method: Upstream) -> Upstream:
    """Return a function called `name` that calls `method`.

    For a group of a Python subclass, as torchft's are, pybind11 takes our wrapper for an override,
    and calls it again without end unless the call comes from a function of the method's name.
    """

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method(self, *args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=name)
    return call


def will_wait(kind: str) -> bool:
    """Say whether the collective being reported blocks. A group's own method never does."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in _WAITING_MODULES:
        frame = frame.f_back
    if frame is None:
        return kind == _BUFFER_BROADCAST
    return not (frame.f_locals.get("async_op") or frame.f_locals.get("async_ops"))


def is_compiling() -> bool:
    dynamo = sys.modules.get(_DYNAMO)
    return bool(dynamo and dynamo.is_compiling())


def _is_traced(tensor: Any) -> bool:
    """A compiler, or the search for a sharding, runs the same code on stand-ins."""
    return type(tensor).__module__.startswith("torch._subclasses") or tensor.is_meta
