"""The cure for a formatter that reads a table ahead: remember how far into the table it is."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shimkit._core.patch import Patch, Upstream
from shimkit._streams.checkpoint import keep_marks
from shimkit._streams.cursor import Cursor, ItemCounter, Mark
from shimkit._streams.pipeline import (
    MODULE,
    State,
    flatten,
    is_a,
    nodes,
    shallow_copy,
)

# Small tables share a snapshot of the input, which costs as much as many rows do.
_ROWS_PER_SNAPSHOT = 256

_Test = Callable[[Any], bool]


def may_read_ahead(node: Any) -> bool:
    """Say whether `node` is a formatter that is given whole tables, here or in some share."""
    return (
        is_a(node, "FormattedExamplesIterable")
        # Upstream's own cure: tables of just the size that the next step takes.
        and not is_a(node.ex_iterable, "RebatchedArrowExamplesIterable")
        # Any source will do: sharding can leave a rank or worker with only that one.
        and any(each.iter_arrow for each in nodes(node.ex_iterable))
    )


def owning_patch(formatter: Any) -> str:
    return getattr(formatter, "_shimkit_patch", "")


def count_rows(patch: Patch, *, is_ours: _Test, may_mark: _Test) -> None:
    """Declare the wrappers that mark the position of each formatter that `is_ours`."""

    @patch.wraps(MODULE, "FormattedExamplesIterable.__iter__")
    def counted(upstream: Upstream, self: Any) -> Any:
        if self._state_dict and self.ex_iterable.iter_arrow and is_ours(self):
            return flatten(_rows(patch.id, upstream, self))
        return upstream(self)

    keep_marks(patch, may_mark)


def follow_read_ahead(patch: Patch, step_class: str) -> None:
    """Count the rows of the formatters under the steps of class `step_class`."""

    def is_at_risk(step: Any) -> bool:
        return type(step).__name__ == step_class and may_read_ahead(step.ex_iterable)

    @patch.wraps(MODULE, "MappedExamplesIterable._iter")
    def claim_formatter(upstream: Upstream, self: Any) -> Any:
        if is_at_risk(self):
            self.ex_iterable._shimkit_patch = patch.id
        return upstream(self)

    count_rows(patch, is_ours=lambda node: owning_patch(node) == patch.id, may_mark=is_at_risk)


def _rows(patch_id: str, upstream: Upstream, formatter: Any) -> Iterator[Iterable[Any]]:
    cursor = _TableCursor(patch_id, formatter)
    if cursor.loaded:
        cursor.rewind_input(cursor.loaded["input"])
    rows = cursor.handed_on.over(upstream(shallow_copy(formatter, _iter_arrow=cursor.tables)))
    if cursor.loaded:
        next(itertools.islice(rows, cursor.loaded["rows"] - 1, None), None)
    cursor.publish()
    yield rows


class _TableCursor(Cursor):
    """Marks a state of the input from before the current table, and the rows handed on since."""

    def __init__(self, patch_id: str, formatter: Any) -> None:
        super().__init__(patch_id, formatter)
        self.handed_on = ItemCounter()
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
