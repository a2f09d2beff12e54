"""What the reproducers share. Nothing here runs in a training job."""

import os
import sys
from collections.abc import Callable
from typing import Any

from shimkit._core.patch import Seen


def offline_environment(scratch: str) -> dict[str, str]:
    """Return variables that keep the libraries off the network, the GPUs and the user's caches."""
    return {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_DATASETS_CACHE": os.path.join(scratch, "hf", "datasets"),
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "HF_HOME": os.path.join(scratch, "hf"),
        "HF_HUB_OFFLINE": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "OMP_NUM_THREADS": "1",
        "WANDB_MODE": "disabled",
    }


def judge(got: object, *, healthy: object, faulty: bool, text: str) -> Seen:
    """Report health, or the fault if `faulty` says that this is its mark. Anything else raises."""
    if got != healthy and not faulty:
        raise RuntimeError(f"neither the fault nor the right result: {text}")
    return Seen(bool(got != healthy), text)


def crash_or(attempt: Callable[[], Seen], kind: Any, phrase: str) -> Seen:
    """For a fault that is an exception: only one of this `kind`, with this `phrase`, counts."""
    try:
        return attempt()
    except kind as error:
        if phrase not in str(error):
            raise
        message = str(error).strip().rpartition("\n")[2].partition(". ")[0]
        return Seen(True, f"{type(error).__name__}: {message}".removesuffix(": "))
