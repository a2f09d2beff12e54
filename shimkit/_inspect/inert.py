"""Reads a saved file as plain data. It imports and calls nothing that a pickle names."""

import collections
import io
import json
import os
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

# A pickle of its own or a JSON file has to be read whole. No position is this large.
_LARGEST_PLAIN_FILE = 64 << 20
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"
_OLD_TORCH_FILE = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


class DamagedError(ValueError):
    """The file is of a known kind, and does not open."""


class Inert(dict[Any, Any]):
    """Stands for any object: its items are the object's fields, and `args` what it was made of."""

    args: tuple[Any, ...]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        self = super().__new__(cls)
        self.args = args
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "Inert":
        return Inert(*args)

    def __setstate__(self, state: Any) -> None:
        for fields in state if isinstance(state, tuple) else [state]:
            if isinstance(fields, dict):
                self.update(fields)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def extend(self, items: Any) -> None:
        self.update(enumerate(items, len(self)))

    def append(self, item: Any) -> None:
        self.extend([item])


class _Unpickler(pickle._Unpickler):
    """The one written in Python. In C, one wrong bit in an index makes a table of gigabytes."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 spells bytes.
            return lambda text, encoding: text.encode("latin-1")
        return type("Inert", (Inert,), {})  # A class for each, as a pickle can set its attributes.

    def persistent_load(self, storage: Any) -> Any:
        """A tensor's numbers lie beside the pickle, and stay there."""
        return storage


def load(path: Path) -> Any:
    """Read what torch, pickle or json has saved. Return None for any other file."""
    with open(path, "rb") as file:
        start = file.read(len(_ZIP))
        if start == _ZIP:
            return _from_archive(file)
        file.seek(0)
        if _is_old_torch_file(file):  # Three pickles of its own come first, and the numbers last.
            return [unpickle(file) for _ in range(4)][-1]
        if os.path.getsize(path) > _LARGEST_PLAIN_FILE:
            return None
        if start.startswith(_PICKLE):
            return unpickle(file)
        try:
            return json.loads(file.read())
        except (ValueError, RecursionError) as error:
            if start.startswith(b"{") and path.suffix.lower() == ".json":
                raise DamagedError(f"is cut short or damaged ({error})") from None
            return None


def is_torch_file(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.peek(len(_ZIP)).startswith(_ZIP) or _is_old_torch_file(file)


def from_bytes(data: bytes) -> Any:
    return (_from_archive if data.startswith(_ZIP) else unpickle)(io.BytesIO(data))


def unpickle(file: IO[bytes]) -> Any:
    try:
        return _Unpickler(file).load()
    except Exception as error:  # noqa: BLE001 - a damaged pickle can raise anything
        raise DamagedError(f"is cut short or damaged ({error})") from None


def bytes_of(tensor: Inert, path: Path) -> bytes:
    """Read the numbers of one small tensor that `load` has found in `path`."""
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        return archive.read(f"{folder}/data/{tensor.args[0][2]}")


def _is_old_torch_file(file: io.BufferedReader) -> bool:
    start = file.peek(32)[:32]
    return start.startswith(_PICKLE) and _OLD_TORCH_FILE in start


def _from_archive(file: IO[bytes]) -> Any:
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            pickled = archive.read(names[0]) if names else None
    except Exception:  # noqa: BLE001 - as can a damaged archive
        raise DamagedError("is cut short or damaged") from None
    return pickled and unpickle(io.BytesIO(pickled))
