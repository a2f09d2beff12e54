"""The empty-shard guard of a bare loader, which has to find out whether it is for training."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from shimkit._shards.empty_shard import NOTHING, SPIN_PASSES, Watch, supervising, supervisor


class LoaderWatch(Watch):
    """For a loader in the user's own loop, which is a training loader once it feeds a backward."""

    _steps = 0
    _backward_ran = False
    _channels = itertools.count()
    _feeding: "LoaderWatch | None" = None

    @classmethod
    def before_backward(cls) -> None:
        """Credit the loader that gave the latest batch."""
        watch = cls._feeding
        if watch is not None and not watch.has_trained:
            watch.has_trained = True
            watch._channel = f"loader-{next(cls._channels)}"
            watch.fed(cls._steps)
        cls._backward_ran = True  # A counter here would make `torch.compile` recompile each step.

    @classmethod
    def _step(cls) -> int:
        """Return the number of batches so far that were followed by a backward pass."""
        cls._steps += cls._backward_ran
        cls._backward_ran = False
        return cls._steps

    def over(self, batches: Iterable[Any], epoch: int, *, resumed: bool) -> Iterator[Any]:
        """Yield one pass unchanged. A `resumed` pass may well have nothing left."""
        if supervisor():
            yield from batches
            return
        if self.has_trained:
            self.between_passes()
        batches = iter(batches)
        with supervising(self.trainer):  # The loader may wrap another guarded one.
            batch = next(batches, NOTHING)
        if batch is NOTHING:
            if not resumed:
                self._judge(epoch)
            return
        if self.has_trained:
            self.fed(self._step())
        try:
            while batch is not NOTHING:
                self._step()
                LoaderWatch._feeding = self
                yield batch
                del batch  # Upstream does not hold a batch while it loads the next.
                batch = next(batches, NOTHING)
        finally:
            if LoaderWatch._feeding is self:
                LoaderWatch._feeding = None
        if self.has_trained:
            self.between_passes()

    def _judge(self, epoch: int) -> None:
        if self.has_trained:
            self.check(epoch, self._step())
            if self.empty_passes == SPIN_PASSES and not self._is_joined:
                self.warn(epoch, f"No rank has had a batch for {SPIN_PASSES} epochs.")
        else:
            self._count_empty_pass()
            if not self._is_joined:
                self.warn(epoch, "That is harmless if this loader is not for training.")
