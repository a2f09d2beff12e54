"""Works out which input rows are in a shuffle's buffer, from its random draws alone.

This only picks the point from which a resume replays. The replay proves that it was early enough.
"""

from typing import Any


class BufferedRows:
    """Follows one run of a shuffle, whose first input row has the number `first`."""

    def __init__(self, size: int, first: int) -> None:
        import numpy as np

        self._size, self._first, self._next = size, first, first
        self._rows = np.arange(0)
        self._unused_slots = np.arange(0)

    def note_slots(self, slots: Any) -> None:
        """Up to 5.0, each new row takes the place of a random one. Many are drawn at a time."""
        import numpy as np

        if not len(self._rows):
            self._rows = self._new_rows(self._size)
        np.maximum.at(self._rows, self._unused_slots, self._new_rows(len(self._unused_slots)))
        self._unused_slots = slots

    def note_order(self, order: Any) -> None:
        """From 5.1 on, a full buffer is put in a random order, and its last half is kept."""
        import numpy as np

        rows = np.concatenate([self._rows, self._new_rows(len(order) - len(self._rows))])
        self._rows = rows[order[-(self._size // 2) :]]

    def oldest(self, read: int) -> int:
        """Return the lowest number in the buffer, once the rows before `read` have gone in."""
        import numpy as np

        used, self._unused_slots = np.split(self._unused_slots, [read - self._next])
        np.maximum.at(self._rows, used, self._new_rows(len(used)))
        return int(self._rows.min()) if len(self._rows) else self._first

    def _new_rows(self, count: int) -> Any:
        import numpy as np

        self._next += count
        return np.arange(self._next - count, self._next)
