"""Tells an endless dataset that will never give a sample from one that is about to recover."""

import time

from shimkit._shards.message import Reporter
from shimkit._shards.verdict import SPIN_PASSES

# Where passes are slow, give up on fewer of them: the peers time out after 100 s by default.
_SLOW_PASSES, _SLOW_SECONDS = 10, 60

_CAUSES = (
    "the stream has fewer files than data-parallel ranks times num_workers",
    "a filter rejects every row that this rank reads, or every chat row is longer than the context",
    "there are fewer rows than data-parallel ranks",
)
_REMEDIES = (
    "lower num_workers or the data-parallel degree, or split the data into more files",
    "filter the data before sharding it, or raise the sequence length",
)


def reporter_at(place: tuple[int, int]) -> Reporter:
    return Reporter("torchtitan-empty-shard", "torchtitan", place, _CAUSES, _REMEDIES)


class Streak:
    """The passes in a row that gave nothing."""

    def __init__(self) -> None:
        self._progress: object = None
        self._since = 0.0
        self.first_epoch = 0
        self.passes = 0

    def begin_pass(self, epoch: int, progress: object) -> None:
        """`progress` is any value that differs from the last if the last pass gave something."""
        if progress == self._progress:
            self.passes += 1
        else:
            self._progress, self._since = progress, time.monotonic()
            self.first_epoch, self.passes = epoch, 0

    def is_hopeless(self) -> bool:
        is_slow = self.passes >= _SLOW_PASSES and time.monotonic() - self._since > _SLOW_SECONDS
        return is_slow or self.passes >= SPIN_PASSES
