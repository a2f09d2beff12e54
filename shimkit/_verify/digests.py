"""A row's digest stands for the row: equal contents give equal digests, in any process."""

import hashlib
import pickle
from collections.abc import Iterator, Mapping, Set
from typing import Any

from shimkit._verify.errors import CannotVerifyError


def digest(row: Any) -> bytes:
    hasher = hashlib.blake2b(digest_size=12)
    try:
        for part in _parts(row):
            hasher.update(b"%d:" % len(part))
            hasher.update(part)
    except RecursionError:
        raise CannotVerifyError("a row refers to itself, so rows cannot be compared") from None
    return hasher.digest()


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, str):
        yield from (b"str", value.encode(errors="surrogatepass"))
    elif isinstance(value, bytes | bytearray | memoryview):
        yield from (b"bytes", bytes(value))
    elif value is None or isinstance(value, int | float | complex):
        yield repr(value).encode()  # Unlike `==`, this finds NaN equal to itself.
    elif isinstance(value, Mapping):
        yield b"dict %d" % len(value)
        for key in sorted(value, key=repr):
            yield from _parts(key)
            yield from _parts(value[key])
    elif isinstance(value, list | tuple):
        yield b"list %d" % len(value)
        if set(map(type, value)) <= {int, float}:  # Token ids: some ten times faster in one go.
            yield repr(list(value)).encode()
        else:
            for item in value:
                yield from _parts(item)
    elif isinstance(value, Set):
        yield from (b"set %d" % len(value), *sorted(map(digest, value)))
    else:
        yield from _parts(_contents(value))


def _contents(value: Any) -> Any:
    """Return what an array, an image, a table or any other object holds, as plain data."""
    libraries = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    if "torch" in libraries and hasattr(value, "is_sparse"):
        import torch

        flat = value.detach().cpu().to_dense().reshape(-1).clone()
        return str(value.dtype), list(value.shape), flat.view(torch.uint8).numpy().tobytes()
    if "PIL" in libraries and hasattr(value, "tobytes"):
        return value.mode, value.size, value.getpalette(), value.tobytes()
    if "pyarrow" in libraries and hasattr(value, "to_pylist"):
        return value.to_pylist()
    if "pandas" in libraries and hasattr(value, "to_numpy") and hasattr(value, "keys"):
        return list(getattr(value, "columns", ())), value.to_numpy()  # Not the index.
    if "polars" in libraries and hasattr(value, "to_arrow"):
        return value.to_arrow()
    if hasattr(value, "_hf_encoded"):  # An audio or video decoder from datasets.
        return value._hf_encoded
    if hasattr(value, "__array__"):
        array = value.__array__()
        data = array.tolist() if array.dtype.hasobject else array.tobytes()
        return str(array.dtype), array.shape, data
    if callable(value) and hasattr(value, "__qualname__"):
        return value.__qualname__
    try:
        # What pickle would save, but not its bytes: those depend on which objects are shared.
        reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    except (TypeError, pickle.PicklingError) as error:
        raise CannotVerifyError(
            f"a row holds a {type(value).__name__}, which cannot be compared ({error}). "
            "Leave that column out of what `build` returns."
        ) from None
    if isinstance(reduced, str):
        return reduced
    return [list(each) if isinstance(each, Iterator) else each for each in reduced]
