"""Mends silent faults in pinned ML training libraries. Importing it arms every default patch."""

from shimkit._core.arming import ARMING as _ARMING
from shimkit._core.errors import EmptyShardError, ShimkitWarning
from shimkit._core.registry import REGISTRY as _REGISTRY
from shimkit.patches import CATALOGUE as _CATALOGUE

__all__ = ["EmptyShardError", "ShimkitWarning", "disable", "enable", "lockstep", "status"]
__version__ = "0.2.0"

# Every process of a job pays for this import, so the rest loads on first use, `typing` included.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from shimkit._core.status import Record


def status() -> "list[Record]":
    """Return one record per patch, with `.id`, `.library`, `.version`, `.state` and `.reason`."""
    from shimkit._core.status import records

    return records()


def enable(*patterns: str) -> None:
    """Switch patches on by id, glob or group, here and in processes started from now on."""
    _ARMING.switch(patterns, on=True)


def disable(*patterns: str) -> None:
    """Switch patches off by id, glob or group, undoing those that are already applied."""
    _ARMING.switch(patterns, on=False)


def lockstep(loader: "Iterable[Any]") -> "Any":
    """Wrap `loader` so that each pass ends on all ranks at the step where the first runs out.

    `len`, `state_dict`, `set_epoch` and other attributes pass through. Without a process group,
    nothing changes.
    """
    from shimkit._shards.lockstep import lockstep

    return lockstep(loader)


_REGISTRY.catalogue = _CATALOGUE
_ARMING.arm()
