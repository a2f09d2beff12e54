"""Resumes inside a table that a formatter has read ahead.

A formatter takes a table of, say, 1,000 rows, and hands them on one by one. After 5 of them,
upstream's state already says 1,000. The mark holds the input's state from before the table, and the
number 5. A resume reads the table again and drops those rows.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypedDict

from shimkit._core.patch import Patch, Upstream
from shimkit._streams.checkpoint import keep_marks, report_edited_position
from shimkit._streams.cursor import Cursor, ItemCounter
from shimkit._streams.pipeline import (
    MODULE,
    State,
    flatten,
    is_a,
    shallow_copy,
    source_states,
    steps,
)

# Small tables share a snapshot of the input, which costs as much as many rows do.
_ROWS_PER_SNAPSHOT = 256
_MOST_ROWS_PER_SNAPSHOT = 4096  # A resume reads up to so many again.
_COUNTED = "already counted"

_NodeTest = Callable[[Any], bool]
_owning_patches: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


class TableMark(TypedDict):
    """A state of the input from before the current table, and the rows handed on since."""

    input: State
    rows: int


def may_read_ahead(node: Any) -> bool:
    """Say whether `node` is a formatter that is given whole tables, here or in some share."""
    return (
        is_a(node, "FormattedExamplesIterable")
        # Upstream's own cure: tables of just the size that the next step takes.
        and not is_a(node.ex_iterable, "RebatchedArrowExamplesIterable")
        # Any source will do: sharding can leave a rank or worker with only that one.
        and any(each.iter_arrow for each in steps(node.ex_iterable))
    )


def owning_patch(formatter: Any) -> str:
    """Return the id of the patch that follows this formatter for the step above it, if any."""
    return _owning_patches.get(formatter, "")


def count_rows(patch: Patch, *, is_ours: _NodeTest, may_mark: _NodeTest) -> None:
    """Declare the wrappers that mark the position of each formatter that `is_ours`."""

    @patch.wraps(MODULE, "FormattedExamplesIterable.__iter__")
    def counted(upstream: Upstream, self: Any) -> Any:
        if self._state_dict and self.ex_iterable.iter_arrow and is_ours(self):
            return flatten(_rows(patch.id, upstream, self))
        return upstream(self)

    keep_marks(patch, may_mark, TableMark)


def follow_read_ahead(patch: Patch, step_class: str) -> None:
    """Count the rows of the formatters under the steps of class `step_class`."""

    def is_at_risk(step: Any) -> bool:
        return type(step).__name__ == step_class and may_read_ahead(step.ex_iterable)

    @patch.wraps(MODULE, "MappedExamplesIterable._iter")
    def own_formatter(upstream: Upstream, self: Any) -> Any:
        if is_at_risk(self):
            _owning_patches[self.ex_iterable] = patch.id
        return upstream(self)

    count_rows(patch, is_ours=lambda node: owning_patch(node) == patch.id, may_mark=is_at_risk)


def _rows(patch_id: str, upstream: Upstream, formatter: Any) -> Iterator[Iterable[Any]]:
    cursor = _TableCursor(patch_id, formatter)
    rows = cursor.start(upstream)
    if loaded := cursor.loaded:
        position = cursor.input_state()
        cursor.rewind_input(loaded["input"])
        next(itertools.islice(rows, loaded["rows"], loaded["rows"]), None)
        if cursor.has_missed(position):
            report_edited_position(patch_id)
            cursor = _TableCursor(patch_id, formatter)
            rows = cursor.start(upstream)
            cursor.rewind_input(position)
    cursor.publish()
    yield rows


class _Snapshot(NamedTuple):
    rows_before: int
    input: State


class _TableCursor(Cursor[TableMark]):
    def __init__(self, patch_id: str, formatter: Any) -> None:
        super().__init__(patch_id, formatter)
        self._rows_out = ItemCounter()
        self._rows_in = 0
        self._snapshot = _Snapshot(0, {})
        # Stays true if reading fails or is interrupted: the input may have moved all the same.
        self._is_reading = False

    def start(self, upstream: Upstream) -> Iterator[Any]:
        formatter = shallow_copy(self.node, _iter_arrow=self._tables)
        # Or the wrapper of another patch, further in, would count the rows again.
        _owning_patches[formatter] = _COUNTED
        return self._rows_out.over(upstream(formatter))

    def mark(self) -> TableMark | None:
        if self._rows_out.count == self._rows_in and not self._is_reading:
            return None
        rows_before, state = self._snapshot
        return {"input": state, "rows": self._rows_out.count - rows_before}

    def has_missed(self, position: State) -> bool:
        """Say whether a replay has ended in another table than the saved one.

        This notices an edit in a checkpoint of shimkit 0.1.0, which has no checksum.
        """
        if self._rows_out.count == self._rows_in or _has_own_snapshots(position):
            return False
        return list(source_states(position)) != list(source_states(self.input_state()))

    def _tables(self) -> Iterator[Any]:
        self._snapshot = _Snapshot(0, self.input_state())
        # A snapshot also copies a list of the inputs, so with many, it is taken less often.
        inputs = _most_inputs(self._snapshot.input)
        interval = max(_ROWS_PER_SNAPSHOT, min(4 * inputs, _MOST_ROWS_PER_SNAPSHOT))
        self._is_reading = True
        for key, table in self.node._iter_arrow():
            self._rows_in += len(table)
            self._is_reading = False
            yield key, table
            if self._rows_in - self._snapshot.rows_before >= interval:
                self._snapshot = _Snapshot(self._rows_in, self.input_state())
            self._is_reading = True
        self._is_reading = False


def _has_own_snapshots(state: State) -> bool:
    """Such a step reads ahead too, and a replay need not leave its sources where they were."""
    return "'previous_state" in repr(state)


def _most_inputs(state: State) -> int:
    inputs = state.get("ex_iterables") or [state.get("examples_iterable")]
    if len(inputs) > _ROWS_PER_SNAPSHOT:
        return len(inputs)
    return max([len(inputs), *(_most_inputs(each) for each in inputs if isinstance(each, dict))])
