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
    for holder in PARTIALS.find() if in_partials else ():
        if id(holder.func) in _replaced:
            state = (_replaced[id(holder.func)][1], holder.args, holder.keywords, vars(holder))
            holder.__setstate__(state)  # type: ignore[attr-defined]
    _replaced.clear()


class _Partials:
    """Finds every `functools.partial`.

    After `gc.freeze()` the collector no longer lists the older objects, so we walk to them. That
    takes about a second, and is done once for each freeze. Unfreezing them for a moment would be
    quicker, but cannot be undone exactly.
    """

    def __init__(self) -> None:
        # Made at the last search. If it is no longer listed, there has been a freeze since.
        self._marker: functools.partial[Any] | None = None
        self._frozen: weakref.WeakSet[functools.partial[Any]] = weakref.WeakSet()

    def find(self) -> "list[functools.partial[Any]]":
        listed = [each for each in gc.get_objects() if type(each) is functools.partial]
        if self._marker not in listed and gc.get_freeze_count():
            self._frozen.update(_walk_to_partials())
        self._marker = functools.partial(print)
        return [*listed, *self._frozen]


def _walk_to_partials() -> "list[functools.partial[Any]]":
    seen: dict[int, Any] = {}
    reached = [sys.modules, *gc.get_objects()]
    while new := {id(each): each for each in reached if id(each) not in seen}:
        seen |= new
        reached = list(filter(gc.is_tracked, gc.get_referents(*new.values())))
    found = [each for each in seen.values() if type(each) is functools.partial]
    seen.clear()  # It holds itself, and would keep everything alive until the next collection.
    return found


PARTIALS = _Partials()


def namespace_of(module: object) -> dict[str, Any]:
    """Return a module's globals without waking a lazy module."""
    if not issubclass(type(module), ModuleType):
        return {}
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace
