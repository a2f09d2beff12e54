"""A one-line progress bar, shown only where a person is looking."""

import sys
import time

_WIDTH = 24


class Progress:
    def __init__(self) -> None:
        self._is_shown = sys.stderr is not None and sys.stderr.isatty()
        self._next_draw = 0.0

    def show(self, task: str, rows: int, at_most: int) -> None:
        if self._is_shown and time.monotonic() >= self._next_draw:
            self._next_draw = time.monotonic() + 0.1
            bar = "#" * min(_WIDTH * rows // max(at_most, 1), _WIDTH)
            self._draw(f"[{bar:<{_WIDTH}}] {rows:,}/{at_most:,} rows, {task}"[:79])

    def clear(self) -> None:
        if self._is_shown:
            self._draw("")

    def _draw(self, text: str) -> None:
        print(f"\r{text:<79}\r", end="", file=sys.stderr, flush=True)
