"""Notices when a user's function or collator changes anything that it can reach."""

import collections
import functools
import itertools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from shimkit._state.checksum import checksum
from shimkit._state.random_state import variable_of

_MOST_ITEMS = 10_000  # Of a larger container, only the length counts.
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
# These keep caches, which change no row.
_IGNORED = {"Logger", "PreTrainedTokenizerBase", "module"}


def fingerprint(*roots: object) -> int:
    """Return a number to compare with a later one of the same process."""
    parts: list[object] = []
    waiting, seen = list(roots), {}
    while waiting:
        value = waiting.pop()
        if isinstance(value, str | bytes | int | float | None):
            parts.append(repr(value) if isinstance(value, float) else value)
        elif id(value) not in seen and _IGNORED.isdisjoint(_class_names(value)):
            seen[id(value)] = value
            waiting += _contents(value)
    return hash(tuple(parts))


def _class_names(value: object) -> Iterator[str]:
    return (base.__name__ for base in type(value).__mro__)


def _contents(value: Any) -> list[Any]:
    if generator := variable_of(value):
        state = generator.get()
        return [repr(state.tolist() if hasattr(state, "tolist") else state)]
    if isinstance(value, _CONTAINERS):
        items = value.values() if isinstance(value, dict) else value
        held = tuple(items) if len(value) <= _MOST_ITEMS else ()
        is_flat = {int, str, bytes}.issuperset(map(type, held))  # 20 times as fast, for a table.
        return [len(value), *([hash(held)] if is_flat else held)]
    if isinstance(value, types.FunctionType):
        return [value.__defaults__, value.__kwdefaults__, vars(value), *_variables_of(value)]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        source = getattr(sys.modules.get(value.__module__), "__file__", None) or ""
        is_users = value.__module__ == "__main__" or not _is_installed(source)
        return [*vars(value).values()] if is_users else []
    if hasattr(type(value), "tolist"):
        return [checksum(value)]
    if isinstance(value, Iterator):  # There is no looking inside, so it counts as changed.
        return [next(_unique)]
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [type(value), getattr(value, "__dict__", None), *slots]


_unique = itertools.count()


def _is_installed(path: str) -> bool:
    return not path or "-packages" in path or path.startswith(sys.base_prefix + os.sep + "lib")


def _variables_of(function: types.FunctionType) -> Iterator[object]:
    """Yield what a function has closed over and, unless a library defines it, its globals."""
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # An empty one cannot be read.
            yield cell.cell_contents
    codes = [] if _is_installed(function.__code__.co_filename) else [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        yield from map(function.__globals__.get, code.co_names)
