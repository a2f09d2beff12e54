"""Writes a file of ours into a trainer's checkpoint, and tells which files a kill cut short."""

import contextlib
import glob
import json
import os
import uuid
import zipfile
from collections.abc import Iterable

from shimkit._loaders.messages import log


def write_beside(path: str, content: object, patch_id: str, *, is_contested: bool = False) -> None:
    """Save with torch. `is_contested` says that another process may be writing the same path.

    A full disk is for upstream to report: a file of ours must not be what ends the job.
    """
    import torch

    draft = f"{path}.{uuid.uuid4().hex}" if is_contested else path
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        torch.save(content, draft)
        if is_contested:
            os.replace(draft, path)
    except (OSError, RuntimeError) as error:
        log(patch_id, f"Could not write {path} ({error}), so a resume will have to do without it.")
        with contextlib.suppress(OSError):
            os.remove(draft)


def files_cut_short(folder: str, patterns: Iterable[str]) -> list[str]:
    names = sorted({name for each in patterns for name in glob.glob(each, root_dir=folder)})
    return [name for name in names if _is_cut_short(os.path.join(folder, name))]


def _is_cut_short(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            start, size = file.read(8), os.path.getsize(path)
            if not path.endswith(".safetensors"):
                return size < 8 or (start.startswith(b"PK") and not zipfile.is_zipfile(path))
            header = min(int.from_bytes(start, "little"), size)
            tensors = [
                each
                for name, each in json.loads(file.read(header)).items()
                if name != "__metadata__"
            ]
            return bool(
                size < 8 + header + max((each["data_offsets"][1] for each in tensors), default=0)
            )
    except OSError:
        return False  # That is for upstream to report.
    except ValueError:
        return True
