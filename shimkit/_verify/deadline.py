"""Interrupts a stream that gives no row, as an endless one does whose filter keeps nothing."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class NoRowInTime(BaseException):
    """Not an `Exception`, which a stream that retries its reads would swallow."""


def _interrupt(number: int, frame: object) -> None:
    raise NoRowInTime


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Does nothing off the main thread, on Windows, or where someone else's alarm is set."""
    is_free = hasattr(signal, "setitimer") and not signal.getitimer(signal.ITIMER_REAL)[0]
    if not is_free or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGALRM, _interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before or signal.SIG_DFL)
