"""The guard of a hand-written loop, which sees only its loaders' passes and its backward passes."""

import atexit
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from shimkit._core.errors import ShimkitWarning
from shimkit._shards import collectives
from shimkit._shards.collectives import Groups, rank_and_world_size
from shimkit._shards.message import Reporter
from shimkit._shards.monitor import Monitor, innermost, loop_monitors
from shimkit._shards.notes import Phase
from shimkit._shards.verdict import SPIN_PASSES

NO_BATCH: Any = object()

_EXIT_PATIENCE = 0.5  # Seconds that an exiting rank gives a peer that is still in its pass.
_LOOK_EVERY = 0.1  # Seconds between two looks at the peers, in a run of empty passes.


class _ThisThread(threading.local):
    is_opening = False  # It is fetching a guarded loader's first batch.
    is_cutting = False  # It is closing a pass because a peer has run out.


_this_thread = _ThisThread()


class _Loops:
    """What the loaders of this process share."""

    backward_ran = False  # A counter here would make `torch.compile` recompile each step.
    backward_seen = 0
    open_passes = 0
    peers_are_behind = False
    enter_phase: Callable[[Phase], Any] | None = None

    @classmethod
    def backward_count(cls) -> int:
        """Return a number that has grown if a backward pass ran since the last call."""
        cls.backward_seen += cls.backward_ran
        cls.backward_ran = False
        return cls.backward_seen


def loop_monitor(reporter: Reporter) -> Monitor | None:
    """Return the monitor of this thread's hand-written loops, and start it if there is none."""
    if innermost():
        return None
    if loop_monitors and not (loop_monitors[0].groups and loop_monitors[0].groups.are_alive()):
        loop_monitors.pop().close()
        _Loops.enter_phase = None
    if not loop_monitors and (groups := Groups.find()):
        monitor = Monitor(reporter, groups)
        monitor.open()
        loop_monitors.append(monitor)
        _Loops.enter_phase = collectives.untraced(monitor.enter)
    is_ours = loop_monitors and loop_monitors[0].owner == threading.get_ident()
    return loop_monitors[0] if is_ours else None


def run_backward(backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _Loops.backward_ran = True
    if (enter_phase := _Loops.enter_phase) is None or innermost():
        return backward(*args, **kwargs)
    enter_phase(Phase.BACKWARD)
    try:
        return backward(*args, **kwargs)
    finally:
        enter_phase(Phase.BETWEEN_EPOCHS)


def cut_short(batches: Generator[Any, Any, Any]) -> None:
    """Close a pass, and have its guard count it as the rank that ran out does."""
    _this_thread.is_cutting = True
    try:
        batches.close()
    finally:
        _this_thread.is_cutting = False


def reporter_for(trainer: str, *more_remedies: str) -> Reporter:
    remedies = (
        "iterate shimkit.lockstep(loader), which ends each pass where the first rank runs out",
        *more_remedies,
        "loop until a number of steps, with no collective between epochs",
    )
    return Reporter(trainer, rank_and_world_size(), uneven_remedies=remedies)


class LoaderWatch:
    """One loader. It counts as a training loader once a backward pass has run during its pass."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self._has_trained = False
        self._has_stepped = False  # One of those backward passes synced with the peers.
        self._empty_passes = 0
        self._last_look = 0.0

    def over(self, batches: Iterable[Any], epoch: int, *, resumed: bool) -> Iterator[Any]:
        """Yield one pass unchanged. A `resumed` pass may well have nothing left."""
        if innermost() or _this_thread.is_opening:
            yield from batches  # A trainer, or a loader around this one, knows better.
            return
        monitor = loop_monitor(self.reporter)
        if monitor:
            monitor.has_heartbeat = True
        _this_thread.is_opening = True
        try:
            batches = iter(batches)
            batch = next(batches, NO_BATCH)
        finally:
            _this_thread.is_opening = False
            if monitor:
                monitor.has_heartbeat = _Loops.open_passes > 0
        if batch is NO_BATCH:
            self._end_empty_pass(monitor, epoch, resumed=resumed)
            return
        self._empty_passes = 0
        backward_count = _Loops.backward_count()
        first_step = self._begin_pass(monitor)
        ran_out = False
        try:
            while batch is not NO_BATCH:
                if monitor:
                    monitor.update(has_new_batch=True)
                yield batch
                del batch  # Upstream does not hold a batch while it loads the next.
                batch = next(batches, NO_BATCH)
            ran_out = True
        finally:
            self._has_trained |= _Loops.backward_count() > backward_count
            if monitor:
                self._end_pass(monitor, epoch, first_step, ran_out=ran_out)

    def _begin_pass(self, monitor: Monitor | None) -> int:
        if not monitor:
            return 0
        _Loops.open_passes += 1
        monitor.has_heartbeat = True
        monitor.update(is_in_pass=True)
        return monitor.progress.step

    def _end_pass(self, monitor: Monitor, epoch: int, first_step: int, *, ran_out: bool) -> None:
        _Loops.open_passes -= 1
        monitor.has_heartbeat = _Loops.open_passes > 0
        if monitor not in loop_monitors or monitor.owner != threading.get_ident() or innermost():
            return  # An abandoned iterator is being collected.
        step = monitor.progress.step
        monitor.update(is_in_pass=_Loops.open_passes > 0, has_new_batch=False)
        self._has_stepped |= step > first_step
        ran_out |= _this_thread.is_cutting
        if not ran_out and step == first_step:
            return  # A look at the first batch.
        is_epoch = step > first_step or (
            _this_thread.is_cutting and self._has_stepped and not _has_had_empty_pass(monitor)
        )
        monitor.update(loader_passes=monitor.progress.loader_passes + 1)
        monitor.end_pass(epoch, step if is_epoch else None, ran_out=ran_out, was_empty=False)
        if ran_out:
            monitor.check_next_collective()
            _look_at_peers(monitor)
            return
        try:
            _look_at_peers(monitor)
        except ShimkitWarning as error:  # Strict, but a generator being closed cannot raise.
            logging.getLogger("shimkit").error("%s", error)

    def _end_empty_pass(self, monitor: Monitor | None, epoch: int, *, resumed: bool) -> None:
        if collectives.is_inside_join():
            return
        self._empty_passes += not resumed
        if monitor and (
            self._empty_passes <= 1 or time.monotonic() > self._last_look + _LOOK_EVERY
        ):
            self._last_look = time.monotonic()
            is_epoch = self._has_stepped and not (resumed or _has_had_empty_pass(monitor))
            monitor.update(loader_passes=monitor.progress.loader_passes + 1)
            step = monitor.progress.step if is_epoch else None
            monitor.end_pass(epoch, step, ran_out=True, was_empty=True)
            _look_at_peers(monitor)
        if monitor:
            monitor.check_next_collective()
        if not (resumed or self._has_trained):
            self.reporter.warn(epoch, "That is harmless if this loader is not for training.")
        elif self._empty_passes == SPIN_PASSES:
            self.reporter.warn(epoch, f"It has had no batch for {SPIN_PASSES} epochs.")


def _has_had_empty_pass(monitor: Monitor) -> bool:
    """Empty passes in a row count as one epoch, as ranks that poll a buffer differ in those."""
    steps = [end.step for end in monitor.progress.ends[-2:]]
    return steps == [monitor.progress.step] * 2


def _look_at_peers(monitor: Monitor) -> None:
    passes = monitor.progress.loader_passes
    notes = monitor.warn_of_drift(of_peers_too=True)
    _Loops.peers_are_behind = any(note.progress.loader_passes < passes for note in notes)


@atexit.register
def _close() -> None:
    for monitor in loop_monitors:
        if monitor.is_checking and _Loops.peers_are_behind:
            monitor.look_before_exit(_EXIT_PATIENCE)
        monitor.close()
