"""The guard of a hand-written loop, which sees only its loaders' passes and its backward passes."""

import threading
import time
from collections.abc import Iterator
from typing import Any

from shimkit._core.patch import Upstream
from shimkit._shards.collectives import is_inside_join, rank_and_world_size
from shimkit._shards.interceptor import is_compiling
from shimkit._shards.loop_monitor import loop_monitor, open_loop_monitor
from shimkit._shards.message import Reporter
from shimkit._shards.monitor import innermost
from shimkit._shards.notes import Phase
from shimkit._shards.verdict import SPIN_PASSES

NO_BATCH: Any = object()

_LOOK_EVERY = 0.1  # Seconds between two looks at the peers, in a run of empty passes.


class _ThisThread(threading.local):
    is_opening = False  # It is fetching a guarded loader's first batch.


_this_thread = _ThisThread()


class _Backward:
    has_run = False  # A counter here would make `torch.compile` recompile each step.
    _seen = 0

    @classmethod
    def count(cls) -> int:
        """Return a number that has grown if a backward pass ran since the last call."""
        cls._seen += cls.has_run
        cls.has_run = False
        return cls._seen


def run_backward(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Compiled, it is only upstream's: the guard then knows no more than of `loss.backward()`."""
    _Backward.has_run = True
    if is_compiling() or not (monitor := loop_monitor()):
        return upstream(self, *args, **kwargs)
    monitor.enter(Phase.BACKWARD)
    try:
        return upstream(self, *args, **kwargs)
    finally:
        monitor.enter(Phase.BETWEEN_EPOCHS)


def reporter_for(patch_id: str, trainer: str, *more_remedies: str) -> Reporter:
    remedies = (
        "iterate shimkit.lockstep(loader), which ends each pass where the first rank runs out",
        *more_remedies,
        "loop until a number of steps, with no collective between epochs",
    )
    return Reporter(patch_id, trainer, rank_and_world_size(), uneven_remedies=remedies)


class LoaderWatch:
    """One loader. It counts as a training loader once a backward pass has run during its pass."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self._has_trained = False
        self._empty_passes = 0
        self._next_look = 0.0

    def over(self, batches: Iterator[Any], epoch: int, *, resumed: bool) -> Iterator[Any]:
        """Yield one pass unchanged. A `resumed` pass may well have nothing left."""
        if innermost() or _this_thread.is_opening:
            yield from batches  # A trainer, or a loader around this one, knows better.
            return
        monitor = open_loop_monitor(self.reporter)
        first_step = monitor.begin_pass() if monitor else 0
        backward_count, length, ran_out = _Backward.count(), 0, False
        try:
            batch = _first_of(batches)
            while batch is not NO_BATCH:
                length += 1
                if monitor:
                    monitor.hand_out(length)
                yield batch
                del batch  # Upstream does not hold a batch while it loads the next.
                batch = next(batches, NO_BATCH)
            ran_out = True
        finally:
            self._has_trained |= _Backward.count() > backward_count
            self._empty_passes = 0 if length else self._empty_passes + (not resumed)
            if monitor:
                monitor.leave_pass()
                is_spinning = self._empty_passes > 1 and monitor.unchecked
                if not is_spinning or time.monotonic() > self._next_look:
                    self._next_look = time.monotonic() + _LOOK_EVERY
                    monitor.report_pass(self.reporter, epoch, first_step, length, ran_out=ran_out)
        if length or is_inside_join():
            return
        if not (resumed or self._has_trained):
            self.reporter.warn(epoch, "That is harmless if this loader is not for training.")
        elif self._empty_passes == SPIN_PASSES:
            self.reporter.warn(epoch, f"It has had no batch for {SPIN_PASSES} epochs.")


def _first_of(batches: Iterator[Any]) -> Any:
    _this_thread.is_opening = True
    try:
        return next(batches, NO_BATCH)
    finally:
        _this_thread.is_opening = False
