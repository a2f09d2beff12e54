"""Tells batches apart without keeping them."""

import marshal
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

_ELEMENTS = 256  # Of each tensor or array, evenly spread.


def checksum(value: object) -> int | None:
    """Cover plain data, arrays and CPU tensors. Return None if there is nothing of the kind."""
    parts = list(_parts(value))
    return zlib.crc32(b"".join(parts)) if parts else None


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, Mapping | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(item)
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
            yield from _parts(tuple(value))
