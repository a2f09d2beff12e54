"""Mends silent faults in pinned ML training libraries. Importing it arms every default patch."""

from shimkit._core.arming import ARMING as _ARMING
from shimkit._core.errors import EmptyShardError, ShimkitWarning
from shimkit._core.registry import REGISTRY as _REGISTRY
from shimkit.patches import CATALOGUE as _CATALOGUE

__all__ = ["EmptyShardError", "ShimkitWarning", "disable", "enable", "lockstep", "status", "verify"]
__version__ = "0.3.0"

# Every process of a job pays for this import, so the rest loads on first use, `typing` included.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from shimkit._core.status import Record
    from shimkit._verify.report import Report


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


def verify(
    build: "Callable[..., Any]",
    ranks: int = 1,
    workers: int = 0,
    *,
    batch_size: int = 1,
    max_rows: int = 50_000,
    timeout: int = 120,
    seed: int = 0,
    resume_ranks: "int | None" = None,
) -> "Report":
    """Check your own pipeline: that it repeats, resumes, and gives each row to one rank.

    `build(rank, world_size)` returns that rank's stream; one without parameters is split for you.
    The ranks are simulated. At most `max_rows` rows of the stream are read, each batch within
    `timeout` seconds, and `seed` picks where it is stopped. It is also resumed on `resume_ranks`,
    by default half of several ranks. The report prints well: `assert report.ok, report`.
    """
    from shimkit._verify.errors import without_our_frames
    from shimkit._verify.verification import verify

    try:
        return verify(build, ranks, workers, batch_size, max_rows, timeout, seed, resume_ranks)
    except Exception as error:
        error.__traceback__ = without_our_frames(error.__traceback__)
        raise


_REGISTRY.catalogue = _CATALOGUE
_ARMING.arm()
