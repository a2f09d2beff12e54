"""Rebuilds a shuffle buffer by running upstream's own shuffle over the last part of its input.

Where a row lands depends on the random generator and on counts, never on the rows. So after each
buffer of input, an *anchor* notes the generator, the counts and the state of the input.

Say the buffer holds 1,000 rows, and the job stops at row 500,000. A resume goes back to the anchor
at row 483,000, fills the buffer with 1,000 placeholders for the rows that it held then, and runs
to row 500,000, discarding what comes out. If every placeholder has come out by then, the buffer is
provably what it was. If not, the resume tries again from an older anchor.
"""

import copy
import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypedDict

from shimkit._core.patch import Upstream
from shimkit._core.settings import warn_once
from shimkit._streams.cursor import Cursor, ItemCounter
from shimkit._streams.pipeline import State, at_start, flatten, shallow_copy

# How many buffers back the two saved anchors lie. A row outlives n buffers of input with a chance
# of exp(-n), so the first nearly always does, and the second is there for when it does not.
NEAR, FAR = 17, 40
# A shuffle that merges tables lets its rows go sooner, and reads several buffers ahead.
NEAR_IF_MERGING = 13

_PLACEHOLDER = object()
_IS_PLACEHOLDER = "__shimkit_placeholder__"
_logger = logging.getLogger("shimkit")


class Anchor(TypedDict):
    """A point from which the shuffle can be run again."""

    input: State
    read: int  # Rows taken in by then.
    rng: State  # The state of the bit generator.
    yielded: int  # Items given out at that state of it.
    blanks: int  # Placeholders to start with.


class ShuffleSettings(TypedDict):
    """What must be the same for a replay to give the same order."""

    buffer_size: int
    seed: int  # A checksum of the generator's first state.
    format: str


class ShuffleMark(TypedDict):
    shuffle: ShuffleSettings
    yielded: int
    anchors: list[Anchor]  # Oldest first.
    done: bool


class ShuffleCursor(Cursor[ShuffleMark]):
    """Runs one pass of a shuffle, from the loaded mark if there is one."""

    def __init__(self, patch_id: str, shuffle: Any, upstream: Upstream, *, arrow: bool) -> None:
        super().__init__(patch_id, shuffle)
        self._upstream = upstream
        self._arrow = arrow
        self._settings: ShuffleSettings = {
            "buffer_size": int(shuffle.buffer_size),
            "seed": zlib.crc32(repr(shuffle.generator.bit_generator.state).encode()),
            "format": "arrow" if arrow else "python",
        }
        self._done = False

    def mark(self) -> ShuffleMark:
        return ShuffleMark(
            shuffle=self._settings,
            yielded=self._run.yielded.count,
            anchors=self._run.saved_anchors,
            done=self._done,
        )

    def row_chunks(self) -> Iterator[Iterable[Any]]:
        """Yield the rest of the pass, for `flatten`."""
        loaded, position = self.loaded, self.input_state()
        if loaded is None:
            if not at_start(position):
                _warn_of_inexact_resume("it was saved without this patch, or edited")
            self._start_empty(position)
        elif changed := " and ".join(self._changed_settings(loaded["shuffle"])):
            advice = " (a shuffle needs a fixed seed)" if "seed" in changed else ""
            _warn_of_inexact_resume(f"its {changed} changed since it was saved{advice}")
            self._start_empty(position)
        elif loaded["done"]:
            return
        elif not self._replay(loaded):
            self.rewind_input(position)
            _warn_of_inexact_resume("its input is not what it was")
            self._start_empty(position)
        self.publish()
        try:
            yield self._run.outputs
        finally:
            self._run.close()
        self._done = True

    def _changed_settings(self, saved: Mapping[str, object]) -> list[str]:
        return [name for name, now in self._settings.items() if saved[name] != now]

    def _start_empty(self, position: State) -> None:
        rng = self.node.generator.bit_generator.state
        self._start([Anchor(input=position, read=0, yielded=0, blanks=0, rng=rng)])

    def _start(self, anchors: list[Anchor]) -> None:
        self._run = _ShuffleRun(self.node, self._upstream, self._arrow, anchors, self.input_state)

    def _replay(self, loaded: ShuffleMark) -> bool:
        anchors = list(loaded["anchors"])
        while anchors:
            self.rewind_input(anchors[-1]["input"])
            self._start(anchors)
            if self._run.catch_up(loaded["yielded"]):
                return True
            self._run.close()
            anchors.pop()
            if anchors:
                _logger.warning(
                    "a row stayed unusually long in the shuffle: replaying further back"
                )
        return False


def _warn_of_inexact_resume(reason: str) -> None:
    warn_once(
        f"This shuffle cannot be resumed exactly: {reason}. It goes on as it would "
        "without shimkit, and the rows that were in the buffer are skipped."
    )


class _ShuffleRun:
    """One run of upstream's shuffle, from the last of `anchors` on."""

    def __init__(
        self,
        shuffle: Any,
        upstream: Upstream,
        arrow: bool,
        anchors: list[Anchor],
        input_state: Callable[[], State],
    ) -> None:
        start = anchors[-1]
        self._size = shuffle.buffer_size
        self._input_state = input_state
        self._anchors = list(anchors)
        self.saved_anchors = list(anchors)
        self._read = start["read"]
        self._placeholders = start["blanks"]
        self.yielded = ItemCounter(start["yielded"])
        # Rows yielded beyond one for each item; only merged tables have any.
        self._extra_rows = start["read"] - start["blanks"] - start["yielded"]
        self._rng = _WatchedGenerator(shuffle.generator, start["rng"], self.yielded)

        self._source = shuffle.ex_iterable.iter_arrow() if arrow else iter(shuffle.ex_iterable)
        merges = arrow and _merges_tables(shuffle, upstream)
        self._near = NEAR_IF_MERGING if merges else NEAR
        feed = self._feed_tables() if merges else flatten(self._feed_items())
        outputs = upstream(
            shallow_copy(shuffle, ex_iterable=_FixedInput(feed), generator=self._rng)
        )
        self.outputs = self.yielded.over(self._count_tables(outputs) if merges else outputs)

    def catch_up(self, yielded: int) -> bool:
        """Discard what was yielded before the save, and say whether the buffer is whole."""
        for _, content in itertools.islice(self.outputs, yielded - self.yielded.count):
            if content is _PLACEHOLDER:
                self._placeholders -= 1
        return bool(self._placeholders == 0 and self.yielded.count == yielded)

    def close(self) -> None:
        """Let go of the buffer and the input.

        The input may have prefetching threads. They have to stop before its state is rewound, and
        stopping them from the cycle collector can deadlock.
        """
        self.outputs = self._source = iter(())

    def _feed_items(self) -> Iterator[Iterable[Any]]:
        yield itertools.repeat((0, _PLACEHOLDER), self._placeholders)
        for first in self._source:
            yield (first,)
            yield itertools.islice(self._source, max(self._size - 1, 0))
            self._advance(self._size)

    def _feed_tables(self) -> Iterator[Any]:
        """Feed a shuffle that merges tables: here a placeholder is a row with a flag column."""
        import numpy as np

        def flagged(table: Any, is_placeholder: bool) -> Any:
            return table.append_column(_IS_PLACEHOLDER, [np.full(len(table), is_placeholder)])

        to_feed = has_placeholders = self._placeholders
        for key, table in self._source:
            if to_feed and len(table):
                yield key, flagged(table.take(np.zeros(to_feed, dtype=int)), True)
                to_feed = 0
            yield key, flagged(table, False) if has_placeholders else table
            self._advance(len(table))

    def _count_tables(self, outputs: Iterable[Any]) -> Iterator[Any]:
        for key, table in outputs:
            self._extra_rows += len(table) - 1
            if _IS_PLACEHOLDER in table.column_names:
                if self._placeholders:
                    self._placeholders -= int(table[_IS_PLACEHOLDER].to_numpy().sum())
                yield key, table.drop_columns(_IS_PLACEHOLDER)
            else:
                yield key, table

    def _advance(self, rows: int) -> None:
        """Count rows that the shuffle has taken in, and set an anchor after each buffer of them."""
        self._read += rows
        size = max(self._size, 1)
        if self._read // size == self._anchors[-1]["read"] // size:
            return
        rng, yielded = self._rng.restart_point()
        self._anchors.append(
            Anchor(
                input=self._input_state(),
                read=self._read,
                yielded=yielded,
                blanks=self._read - yielded - self._extra_rows,
                rng=rng,
            )
        )
        while self._anchors[1]["read"] <= self._read - FAR * size:
            del self._anchors[0]
        horizon = self._read - self._near * size
        older = [each for each in self._anchors[1:] if each["read"] <= horizon]
        self.saved_anchors = [self._anchors[0], *older[-1:]]


class _WatchedGenerator:
    """The shuffle's random generator, able to say from where a replay has to draw again."""

    def __init__(self, generator: Any, state: State, yielded: ItemCounter) -> None:
        self._generator = copy.deepcopy(generator)
        self._generator.bit_generator.state = state
        self._yielded = yielded
        self._before_draw: tuple[State, int] | None = None

    def __deepcopy__(self, memo: object) -> "_WatchedGenerator":
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)

    def integers(self, *args: Any, **kwargs: Any) -> Any:
        # Up to 5.0, slots are drawn many at a time, ahead of their use.
        self._before_draw = (self._generator.bit_generator.state, self._yielded.count)
        return self._generator.integers(*args, **kwargs)

    def restart_point(self) -> tuple[State, int]:
        return self._before_draw or (self._generator.bit_generator.state, self._yielded.count)


class _FixedInput:
    """Takes the place of the shuffle's input."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = iter(items)

    def __iter__(self) -> Iterator[Any]:
        return self._items

    iter_arrow = __iter__


def _merges_tables(shuffle: Any, upstream: Upstream) -> bool:
    """From 5.1 on, the Arrow path shuffles the rows of its tables, and not the tables."""
    import pyarrow

    two_tables = _FixedInput([(0, pyarrow.table({"row": [0]}))] * 2)
    return len(list(upstream(shallow_copy(shuffle, ex_iterable=two_tables, buffer_size=8)))) == 1
