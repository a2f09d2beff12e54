"""Follows a replaced function to where other code has already bound it."""

import functools
import gc
import sys
import weakref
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
    for holder in _all_partials() if in_partials else ():
        if id(holder.func) in _replaced:
            state = (_replaced[id(holder.func)][1], holder.args, holder.keywords, vars(holder))
            holder.__setstate__(state)  # type: ignore[attr-defined]
    _replaced.clear()


def _all_partials() -> "list[functools.partial[Any]]":
    unfrozen = [each for each in gc.get_objects() if type(each) is functools.partial]
    return [*unfrozen, *FROZEN_PARTIALS.find()]


class _FrozenPartials:
    """After `gc.freeze()` the collector no longer lists the older objects, so walk to them.

    That takes about a second, so it is done again only once more objects have been frozen.
    Unfreezing them for a moment would be quicker, but cannot be undone exactly.
    """

    def __init__(self) -> None:
        self._frozen_count = 0
        self._found: weakref.WeakSet[functools.partial[Any]] = weakref.WeakSet()

    def find(self) -> "list[functools.partial[Any]]":
        count_before, self._frozen_count = self._frozen_count, gc.get_freeze_count()
        if self._frozen_count > count_before:
            seen: dict[int, Any] = {}
            reached = [sys.modules, *gc.get_objects()]
            while new := {id(each): each for each in reached if id(each) not in seen}:
                seen |= new
                reached = list(filter(gc.is_tracked, gc.get_referents(*new.values())))
            self._found.update(each for each in seen.values() if type(each) is functools.partial)
            seen.clear()
        return list(self._found)


FROZEN_PARTIALS = _FrozenPartials()


def namespace_of(module: object) -> dict[str, Any]:
    """Return a module's globals without waking a lazy module."""
    if not issubclass(type(module), ModuleType):
        return {}
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace
