"""Rebuilds a shuffle buffer by running upstream's own shuffle over the last stretch of its input.

Where a row lands depends on the random generator and on counts, never on the rows. An anchor notes
both, with the state of the input. To resume, the shuffle starts at an anchor with blanks for the
rows that it held then, and runs to the saved position. If every blank has come out by then, the
buffer is provably what it was.
"""

import copy
import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shimkit._core.patch import Upstream
from shimkit._core.settings import warn_once
from shimkit._streams.cursor import Cursor, ItemCounter, Mark
from shimkit._streams.pipeline import State, at_start, flatten, shallow_copy

# How many buffers back the two saved anchors lie. A row outlives n buffers of input with a chance
# of exp(-n), so the first nearly always does, and the second is there for when it does not.
NEAR, FAR = 17, 40
# A shuffle that merges tables lets its rows go sooner, and reads several buffers ahead.
NEAR_IF_MERGING = 13

_BLANK = object()
_IS_BLANK = "__shimkit_blank__"
_logger = logging.getLogger("shimkit")


class ShuffleCursor(Cursor):
    """Marks how many items a shuffle has yielded, and the anchors to replay from."""

    def __init__(self, patch_id: str, shuffle: Any, upstream: Upstream, *, arrow: bool) -> None:
        super().__init__(patch_id, shuffle)
        self._upstream = upstream
        self._arrow = arrow
        self._identity = {
            "buffer_size": shuffle.buffer_size,
            "seed": zlib.crc32(repr(shuffle.generator.bit_generator.state).encode()),
            "format": "arrow" if arrow else "python",
        }
        self._done = False

    def mark(self) -> Mark:
        return Mark(
            shuffle=self._identity,
            yielded=self._run.yielded.count,
            anchors=self._run.saved_anchors,
            done=self._done,
        )

    def row_chunks(self) -> Iterator[Iterable[Any]]:
        loaded, position = self.loaded, self.input_state()
        if loaded is None:
            obstacle = "" if at_start(position) else "it was saved without this patch"
        elif changed := [
            key for key, now in self._identity.items() if loaded["shuffle"][key] != now
        ]:
            obstacle = f"its {' and '.join(changed)} changed since it was saved"
            obstacle += " (a shuffle needs a fixed seed)" if "seed" in changed else ""
        elif loaded["done"]:
            self.node._state_dict[self._key] = loaded
            return
        elif self._replay(loaded):
            obstacle = ""
        else:
            obstacle = "its input is not what it was"
            self.rewind_input(position)
        if obstacle:
            warn_once(
                f"This shuffle cannot be resumed exactly: {obstacle}. It goes on as it would "
                "without shimkit, and the rows that were in the buffer are skipped."
            )
        if obstacle or loaded is None:
            rng = self.node.generator.bit_generator.state
            self._start([{"input": position, "read": 0, "yielded": 0, "blanks": 0, "rng": rng}])
        self.publish()
        try:
            yield self._run.outputs
        finally:
            self._run.close()
        self._done = True

    def _start(self, anchors: list[State]) -> None:
        self._run = _Run(self.node, self._upstream, self._arrow, anchors, self.input_state)

    def _replay(self, loaded: Mark) -> bool:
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


class _Run:
    """One run of upstream's shuffle, from the last of `anchors` on."""

    def __init__(
        self,
        shuffle: Any,
        upstream: Upstream,
        arrow: bool,
        anchors: list[State],
        input_state: Callable[[], State],
    ) -> None:
        start = anchors[-1]
        self._size = shuffle.buffer_size
        self._input_state = input_state
        self._anchors = list(anchors)
        self.saved_anchors = list(anchors)
        self._read = start["read"]
        self._blanks = start["blanks"]
        self.yielded = ItemCounter(start["yielded"])
        # Rows yielded beyond one for each item; only merged tables have any.
        self._extra_rows = start["read"] - start["blanks"] - start["yielded"]
        self._rng = _WatchedGenerator(shuffle.generator, start["rng"], self.yielded)

        self._source = shuffle.ex_iterable.iter_arrow() if arrow else iter(shuffle.ex_iterable)
        merges = arrow and _merges_tables(shuffle, upstream)
        self._near = NEAR_IF_MERGING if merges else NEAR
        feed = self._feed_tables() if merges else flatten(self._feed_items())
        outputs = upstream(shallow_copy(shuffle, ex_iterable=_Feed(feed), generator=self._rng))
        self.outputs = self.yielded.over(self._count_tables(outputs) if merges else outputs)

    def catch_up(self, yielded: int) -> bool:
        """Discard what was yielded before the save, and say whether the buffer is whole."""
        for _, content in itertools.islice(self.outputs, yielded - self.yielded.count):
            if content is _BLANK:
                self._blanks -= 1
        return bool(self._blanks == 0 and self.yielded.count == yielded)

    def close(self) -> None:
        """Let go of the buffer and the input.

        The input may have prefetching threads. They have to stop before its state is rewound, and
        stopping them from the cycle collector can deadlock.
        """
        self.outputs = self._source = iter(())

    def _feed_items(self) -> Iterator[Iterable[Any]]:
        yield itertools.repeat((0, _BLANK), self._blanks)
        for first in self._source:
            yield (first,)
            yield itertools.islice(self._source, max(self._size - 1, 0))
            self._advance(self._size)

    def _feed_tables(self) -> Iterator[Any]:
        """Feed a shuffle that merges tables: here a blank is a row, known by an added column."""
        import numpy as np

        def flagged(table: Any, blank: bool) -> Any:
            return table.append_column(_IS_BLANK, [np.full(len(table), blank)])

        blanks_to_feed = has_blanks = self._blanks
        for key, table in self._source:
            if blanks_to_feed and len(table):
                yield key, flagged(table.take(np.zeros(blanks_to_feed, dtype=int)), True)
                blanks_to_feed = 0
            yield key, flagged(table, False) if has_blanks else table
            self._advance(len(table))

    def _count_tables(self, outputs: Iterable[Any]) -> Iterator[Any]:
        for key, table in outputs:
            self._extra_rows += len(table) - 1
            if _IS_BLANK in table.column_names:
                self._blanks -= int(table[_IS_BLANK].to_numpy().sum()) if self._blanks else 0
                yield key, table.drop_columns(_IS_BLANK)
            else:
                yield key, table

    def _advance(self, rows: int) -> None:
        """Count rows that the shuffle has taken in, and set an anchor after each buffer of them."""
        self._read += rows
        size = max(self._size, 1)
        if self._read // size == self._anchors[-1]["read"] // size:
            return
        rng, yielded = self._rng.restart_point()
        blanks = self._read - yielded - self._extra_rows
        self._anchors.append(
            {
                "input": self._input_state(),
                "read": self._read,
                "yielded": yielded,
                "blanks": blanks,
                "rng": rng,
            }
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


class _Feed:
    """Takes the place of the shuffle's input."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = iter(items)

    def __iter__(self) -> Iterator[Any]:
        return self._items

    iter_arrow = __iter__


def _merges_tables(shuffle: Any, upstream: Upstream) -> bool:
    """From 5.1 on, the Arrow path shuffles the rows of its tables, and not the tables."""
    import pyarrow

    two_tables = _Feed([(0, pyarrow.table({"row": [0]}))] * 2)
    return len(list(upstream(shallow_copy(shuffle, ex_iterable=two_tables, buffer_size=8)))) == 1
