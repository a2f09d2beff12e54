"""Reads all but the tensors of a folder that `torch.distributed.checkpoint` has written."""

import os
from pathlib import Path
from typing import Any

from shimkit._inspect import inert
from shimkit._inspect.checkpoint import Checkpoint

METADATA = ".metadata"


def is_sharded(folder: Path) -> bool:
    return (folder / METADATA).is_file() or any(folder.glob("*.distcp"))


def writers_of(folder: Path) -> int:
    return len({path.name.split("_")[2] for path in folder.glob("__*_*.distcp")})


def index_of(checkpoint: Checkpoint, folder: Path) -> Any:
    """Return the folder's list of items, if all of them are there."""
    if not (folder / METADATA).is_file():
        checkpoint.fail(folder / METADATA, "is missing, and a save writes it last")
        return None
    try:
        with open(folder / METADATA, "rb") as file:
            index = inert.unpickle(file)
    except inert.DamagedError as error:
        checkpoint.fail(folder / METADATA, str(error))
        return None
    sizes: dict[Path, int] = {}
    for place in index["storage_data"].values():
        path = folder / os.path.basename(place["relative_path"])
        sizes[path] = max(sizes.get(path, 0), place["offset"] + place["length"])
    lacking = [path for path, size in sizes.items() if not _has_size(path, size)]
    for path in sorted(lacking):
        checkpoint.fail(path, "is cut short" if path.exists() else "is missing")
    return None if lacking else index


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size >= size


def objects_in(checkpoint: Checkpoint, folder: Path) -> dict[Any, Any]:
    """Return the saved state, nested as the job gave it, without its tensors and optimizers."""
    index = index_of(checkpoint, folder)
    nested: dict[Any, Any] = {}
    for item, place in index["storage_data"].items() if index else ():
        name = item["fqn"]
        if "size" in index["state_dict_metadata"][name] or name.startswith("optim"):
            continue
        *parents, last = (index.get("planner_data") or {}).get(name, [name])
        holder = nested
        for key in parents:
            holder = holder.setdefault(key, {})
        with open(path := folder / os.path.basename(place["relative_path"]), "rb") as file:
            file.seek(place["offset"])
            try:
                holder[last] = inert.from_bytes(file.read(place["length"]))
            except inert.DamagedError as error:
                checkpoint.fail(path, str(error))
    return {key: _with_lists(value) for key, value in nested.items()}


def _with_lists(value: Any) -> Any:
    if type(value) is not dict:
        return value
    if value and all(isinstance(key, int) for key in value):
        return [_with_lists(value.get(index)) for index in sorted(value)]
    return {key: _with_lists(item) for key, item in value.items()}
