"""Tells batches apart without keeping them."""

import dataclasses
import marshal
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

_ELEMENTS = 256  # Of each tensor or array, evenly spread.
_DEPTH = 3  # Of objects within objects.


def checksum(value: object) -> int | None:
    """Cover plain data, arrays and CPU tensors, also in objects. Return None if there are none."""
    parts = list(_parts(value))
    return zlib.crc32(b"".join(parts)) if parts else None


def _parts(value: Any, depth: int = _DEPTH) -> Iterator[bytes]:
    if isinstance(value, Mapping | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(item, depth)
        return
    try:
        if hasattr(value, "flatten") and hasattr(value, "tolist"):
            if not getattr(value, "is_cpu", True):  # Reading it would wait for the device.
                return
            # NumPy's flatten() copies, and the array may be a memory map of many gigabytes.
            value = value.flat if hasattr(value, "flat") else value.flatten()
            value = value[:: len(value) // _ELEMENTS + 1].tolist()
        yield marshal.dumps(value, 2)  # Version 2 ignores object identity.
    except (RuntimeError, TypeError, ValueError):  # A sparse tensor, say, or an image.
        if isinstance(value, list):
            yield from _parts(tuple(value), depth)
        elif depth and dataclasses.is_dataclass(value):
            fields = (getattr(value, each.name, None) for each in dataclasses.fields(value))
            yield from _parts(tuple(fields), depth - 1)
        elif depth:
            yield from _parts(getattr(value, "__dict__", ()), depth - 1)
