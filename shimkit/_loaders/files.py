"""Writes a file of ours into a trainer's checkpoint."""

import contextlib
import os
import uuid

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
