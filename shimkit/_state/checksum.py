"""Tells batches apart without keeping them."""

import collections
import dataclasses
import itertools
import marshal
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_ELEMENTS = 256  # Of each tensor or array, evenly spread.
_FIELDS = 256  # Of an object and all that it refers to, nearest first.


def checksum(value: object) -> int | None:
    """Cover plain data, arrays and CPU tensors, also in objects. Return None if there are none."""
    parts = list(_parts(value))
    return zlib.crc32(b"".join(parts)) if parts else None


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, Mapping | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(item)
        return
    try:
        if hasattr(type(value), "flatten") and hasattr(type(value), "tolist"):
            if not getattr(value, "is_cpu", True):  # Reading it would wait for the device.
                return
            # NumPy's flatten() copies, and the array may be a memory map of many gigabytes.
            value = value.flat if hasattr(value, "flat") else value.flatten()
            value = value[:: len(value) // _ELEMENTS + 1].tolist()
        yield marshal.dumps(value, 2)  # Version 2 ignores object identity.
    except (RuntimeError, TypeError, ValueError):  # A sparse tensor, say, or an image.
        yield from _parts(tuple(value)) if isinstance(value, list) else _parts_inside(value)


def _parts_inside(owner: Any) -> Iterator[bytes]:
    """An object may refer to anything, so look only a little way in, and run none of its code."""
    waiting = collections.deque([owner])
    for _ in range(_FIELDS):
        if not waiting:
            return
        value = waiting.popleft()
        kind = type(value)
        if kind in (bool, bytes, float, int, str):
            yield marshal.dumps(value, 2)
        elif kind in (dict, list, tuple):
            waiting.extend(itertools.islice(value.values() if kind is dict else value, _FIELDS))
        elif kind.__name__ not in ("Tensor", "ndarray"):
            waiting.extend(itertools.islice(_fields_of(value), _FIELDS))
        elif value is not owner:
            yield from _parts(value)


def _fields_of(owner: Any) -> Iterable[Any]:
    try:
        if dataclasses.is_dataclass(type(owner)):
            return [object.__getattribute__(owner, each.name) for each in dataclasses.fields(owner)]
        return list(object.__getattribute__(owner, "__dict__").values())
    except AttributeError:
        return ()
