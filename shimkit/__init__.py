"""Mends silent faults in pinned ML training libraries. Importing it arms every default patch."""

from shimkit._core.errors import EmptyShardError, ShimkitWarning
from shimkit._core.hook import arm as _arm

__all__ = ["EmptyShardError", "ShimkitWarning", "disable", "enable", "status"]

# Every process of a job pays for this import, so the rest loads on first use, `typing` included.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from shimkit._core.status import Record


def status() -> "list[Record]":
    """Return one record per patch, with `.id`, `.library`, `.version`, `.state` and `.reason`."""
    from shimkit._core.status import records

    return records()


def enable(*patterns: str) -> None:
    """Switch patches on by id or glob, here and in processes started from now on."""
    from shimkit._core.engine import switch

    switch(patterns, on=True)


def disable(*patterns: str) -> None:
    """Switch patches off by id or glob, undoing those that are already applied."""
    from shimkit._core.engine import switch

    switch(patterns, on=False)


_arm()
