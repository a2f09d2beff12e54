"""Follows a replaced function to where other code has already bound it."""

import functools
import gc
import sys
from types import ModuleType
from typing import Any

# By the old function's id. The entry keeps it alive, so the id stays its own.
_replaced: dict[int, tuple[Any, Any]] = {}


def note_replacement(old: Any, new: Any) -> None:
    """Remember a replacement. A search costs the same for one function as for many."""
    _replaced.update({key: (a, new) for key, (a, b) in _replaced.items() if b is old})
    _replaced[id(old)] = (old, new)


def rebind(*, in_partials: bool) -> None:
    """Update each `from module import function`, and if asked each `functools.partial`."""
    if not _replaced:
        return
    for module in list(sys.modules.values()):
        namespace = namespace_of(module)
        if not _replaced.keys().isdisjoint(map(id, list(namespace.values()))):
            for name, value in list(namespace.items()):
                if id(value) in _replaced:
                    namespace[name] = _replaced[id(value)][1]
    for holder in gc.get_objects() if in_partials else ():
        if type(holder) is functools.partial and id(holder.func) in _replaced:
            state = (_replaced[id(holder.func)][1], holder.args, holder.keywords, vars(holder))
            holder.__setstate__(state)  # type: ignore[attr-defined]
    _replaced.clear()


def namespace_of(module: object) -> dict[str, Any]:
    """Return a module's globals without waking a lazy module."""
    if not issubclass(type(module), ModuleType):
        return {}
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace
