"""The cure that `map` and `filter` share: remember how far into its table the formatter is."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from shimkit._patch import Patch, Upstream
from shimkit.patches.datasets._checkpoint import keep_marks
from shimkit.patches.datasets._cursor import Cursor, Mark, Tally
from shimkit.patches.datasets._pipeline import MODULE, State, is_a, one_after_another, stand_in

# Small tables share a snapshot of the input, which costs as much as many rows do.
_ROWS_PER_SNAPSHOT = 256


def follow_read_ahead(patch: Patch, step_class: str) -> None:
    """Declare the wrappers for the steps of class `step_class`."""

    def reads_ahead(step: Any) -> bool:
        if type(step).__name__ != step_class:
            return False
        formatter = step.ex_iterable
        return (
            is_a(formatter, "FormattedExamplesIterable")
            and bool(formatter.ex_iterable.iter_arrow)
            # Upstream's own cure: tables of just the size that the step takes.
            and not is_a(formatter.ex_iterable, "RebatchedArrowExamplesIterable")
        )

    @patch.wraps(MODULE, "MappedExamplesIterable._iter")
    def claim_formatter(upstream: Upstream, self: Any) -> Any:
        if reads_ahead(self):
            self.ex_iterable._shimkit_patch = patch.id
        return upstream(self)

    @patch.wraps(MODULE, "FormattedExamplesIterable.__iter__")
    def count_rows(upstream: Upstream, self: Any) -> Any:
        if getattr(self, "_shimkit_patch", None) != patch.id or not self._state_dict:
            return upstream(self)
        return one_after_another(_rows(patch.id, upstream, self))

    keep_marks(patch, reads_ahead)


def _rows(patch_id: str, upstream: Upstream, formatter: Any) -> Iterator[Iterable[Any]]:
    cursor = _TableCursor(patch_id, formatter)
    if cursor.loaded:
        cursor.rewind_input(cursor.loaded["input"])
    rows = cursor.handed_on.over(upstream(stand_in(formatter, _iter_arrow=cursor.tables)))
    if cursor.loaded:
        next(itertools.islice(rows, cursor.loaded["rows"] - 1, None), None)
    cursor.publish()
    yield rows


class _TableCursor(Cursor):
    """Marks a state of the input from before the current table, and the rows handed on since."""

    def __init__(self, patch_id: str, formatter: Any) -> None:
        super().__init__(patch_id, formatter)
        self.handed_on = Tally()
        self._read = 0
        self._snapshot: tuple[int, State] = (0, {})

    def tables(self) -> Iterator[Any]:
        self._snapshot = (0, self.input_state())
        for key, table in self.node._iter_arrow():
            self._read += len(table)
            yield key, table
            if self._read - self._snapshot[0] >= _ROWS_PER_SNAPSHOT:
                self._snapshot = (self._read, self.input_state())

    def mark(self) -> Mark | None:
        if self.handed_on.count == self._read:
            return None  # Between tables, upstream's state is right as it is.
        rows_before, state = self._snapshot
        return Mark(input=state, rows=self.handed_on.count - rows_before)
