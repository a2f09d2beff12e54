"""How every guard decides that a shard is empty, and how it says so.

A rank with no batch is at fault unless all ranks ran out together after training something. To
tell, each rank leaves a note in the process group's store as a pass begins and ends. That is no
collective: ranks may be in different epochs, and only an empty rank ever reads or waits.
"""

import contextlib
import gc
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shimkit._core.errors import EmptyShardError, ShimkitWarning
from shimkit._core.settings import is_strict, warn_once

# Seconds for a peer to reach the end of its pass, and then to look into its next one. The first
# covers the rest of one step; the second a checkpoint, an evaluation or a slow stream, but ends
# before the 10 minutes after which NCCL gives up on a rank.
MID_PASS_WAIT = 60.0
BETWEEN_PASSES_WAIT = 480.0
# So many empty passes in a row are a spin. A stream that is dealt anew recovers long before.
SPIN_PASSES = 100

NOTHING: Any = object()
STREAM_CAUSES = (
    "a filter rejects every row of the files dealt to this rank (set_epoch deals them anew)",
    "there are fewer files or rows than ranks, or than one batch with drop_last",
    "the data is a one-shot iterator that is used up",
)
STREAM_REMEDIES = (
    "filter the data before sharding it, or split it into more files that each keep some rows",
    "use fewer ranks, or turn drop_last off",
    "give the loader a dataset that starts again on each iteration",
)

_supervisors: list[str] = []


class StrictEmptyShardError(EmptyShardError, ShimkitWarning):
    """What a guard's warning becomes under `SHIMKIT_STRICT`."""


def describe(
    trainer: str,
    *,
    rank: int,
    world_size: int,
    epoch: int,
    causes: Sequence[str],
    remedies: Sequence[str],
    detail: str = "",
) -> str:
    """Return the message of an `EmptyShardError`."""
    headline = f"{trainer}: empty shard on rank {rank} of {world_size} in epoch {epoch}. {detail}"
    return "\n".join(
        [
            headline.rstrip(),
            "Likely causes:",
            *(f"  - {cause}" for cause in causes),
            "Remedies:",
            *(f"  - {remedy}" for remedy in remedies),
        ]
    )


def rank_and_world_size() -> tuple[int, int]:
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


@contextlib.contextmanager
def supervising(trainer: str) -> Iterator[None]:
    """Keep the guards of bare loaders quiet: `trainer` knows better what they are for."""
    _supervisors.append(trainer)
    try:
        yield
    finally:
        _supervisors.remove(trainer)


def supervisor() -> str:
    return _supervisors[-1] if _supervisors else ""


class _Note(NamedTuple):
    times_empty: int = 0
    fed_at: int = -1  # The last step for which the rank is known to have held a batch.
    between_passes: int = 1


class Watch:
    """One rank's view of one training loader. A `step` is any count that ranks keep in lockstep."""

    def __init__(
        self,
        trainer: str,
        place: tuple[int, int],
        causes: Sequence[str] = STREAM_CAUSES,
        remedies: Sequence[str] = STREAM_REMEDIES,
    ) -> None:
        self.trainer = self._channel = trainer
        self.rank, self.world_size = place
        self.causes, self.remedies = causes, remedies
        self.has_trained = False
        self.empty_passes = 0
        self._is_joined = False
        self._note = _Note()

    def fed(self, step: int, *, last: bool = False) -> None:
        """Tell the peers that this rank holds a batch. Call it before the step's collectives."""
        self.empty_passes = 0
        self._post(self._note._replace(fed_at=step, between_passes=int(last)))

    def between_passes(self, between: bool = True) -> None:
        self._post(self._note._replace(between_passes=int(between)))

    def check(self, epoch: int, step: int) -> None:
        """Judge an empty training pass: raise, unless the run is valid."""
        self._count_empty_pass()
        if self._is_joined:
            return
        if not self.has_trained:
            raise self.error(epoch, "It has had no training batch in this run.")
        if (why := self.peer_with_data(step)) and not _inside_join():
            raise self.error(epoch, why)

    def peer_with_data(self, step: int) -> str:
        """Name a peer that goes on training, or return "" if none is known to."""
        before = self._note
        self._post(before._replace(times_empty=before.times_empty + 1, between_passes=1))
        step = max(step, before.fed_at + 1)
        for peer in range(self.world_size):
            if peer != self.rank and (why := self._ask(peer, step)):
                self._note = before
                return why
        return ""

    def error(self, epoch: int, detail: str) -> EmptyShardError:
        message = describe(
            self.trainer,
            rank=self.rank,
            world_size=self.world_size,
            epoch=epoch,
            causes=self.causes,
            remedies=self.remedies,
            detail=detail,
        )
        return EmptyShardError(message)

    def warn(self, epoch: int, detail: str) -> None:
        message = str(self.error(epoch, detail))
        if is_strict():
            raise StrictEmptyShardError(message)
        warn_once(message, key=f"{self.trainer}: {detail}")

    def _count_empty_pass(self) -> None:
        if not self.empty_passes:  # The look is too slow for every pass of a long streak.
            self._is_joined = _inside_join()
        self.empty_passes += 1

    def _ask(self, peer: int, step: int) -> str:
        start, pause = time.monotonic(), 0.001
        # A peer without a note is not reading this loader, and so has no say.
        while (note := self._read(peer)) and note.times_empty < self._note.times_empty:
            waited = time.monotonic() - start
            if note.fed_at >= step:
                return f"Rank {peer} still has data, and would wait for this rank."
            if not note.between_passes and waited > MID_PASS_WAIT:
                return f"Rank {peer} is still inside an epoch after {MID_PASS_WAIT:g} s."
            if waited > BETWEEN_PASSES_WAIT:
                break
            if pause < 1 <= 1.2 * pause:
                logging.getLogger("shimkit").warning(
                    "rank %d has run out of data; waiting to hear from rank %d", self.rank, peer
                )
            time.sleep(pause)
            pause = min(1.2 * pause, 1)
        return ""

    def _post(self, note: _Note) -> None:
        self._note = note
        if (store := self._store()) is not None:
            with contextlib.suppress(RuntimeError):  # The store's host has finished and gone.
                store.set(f"shimkit/{self._channel}/{self.rank}", " ".join(map(str, note)))

    def _read(self, peer: int) -> _Note | None:
        if (store := self._store()) is not None:
            with contextlib.suppress(RuntimeError):
                # Unlike `get`, this does not block on a missing key.
                words = store.compare_set(f"shimkit/{self._channel}/{peer}", "", "-").split()
                if len(words) == len(_Note._fields):
                    return _Note(*map(int, words))
        return None

    def _store(self) -> Any:
        import torch.distributed as dist

        if self.world_size == 1 or not (dist.is_available() and dist.is_initialized()):
            return None
        is_ours = dist.get_world_size() == self.world_size
        return dist.distributed_c10d._get_default_store() if is_ours else None


def _inside_join() -> bool:
    """Say whether DDP's `join()` is in force. It keeps no register, so look for its object."""
    join = getattr(sys.modules.get("torch.distributed.algorithms.join"), "Join", None)
    holders = gc.get_referrers(join) if join else ()
    return any(type(each) is join and getattr(each, "_enable", True) for each in holders)
