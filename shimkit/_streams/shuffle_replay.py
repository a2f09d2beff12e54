"""Rebuilds a shuffle buffer by running upstream's own shuffle over the last part of its input.

Where a row lands depends on the random generator and on counts, never on the rows. So after each
half buffer of input, an *anchor* notes the generator, the counts and the state of the input.

Say the buffer holds 1,000 rows, the job stops at row 500,000, and the oldest row in the buffer is
492,300. A resume goes back to the anchor at row 492,000, fills the buffer with 1,000 placeholders
for the rows that it held then, and runs to row 500,000, discarding what comes out. If every
placeholder has come out by then, the buffer is provably what it was. If not, the resume tries again
from an older anchor. If the input does not end up at the saved position, it has not repeated, and
the shuffle goes on as upstream's would.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypedDict

from shimkit._core.errors import describe
from shimkit._core.patch import Upstream
from shimkit._core.settings import warn_once
from shimkit._streams.buffered_rows import BufferedRows
from shimkit._streams.cursor import Cursor, ItemCounter, ReplayMark
from shimkit._streams.deferred_maps import DeferredMaps
from shimkit._streams.pipeline import State, at_start, flatten, shallow_copy
from shimkit._streams.replay_bounds import PositionMissedError, is_being_replayed

# Two anchors are saved: the last before the oldest row in the buffer, and one FAR buffers back.
FAR = 40
# Following the rows of a small buffer would slow it down, so there the first lies NEAR buffers
# back. A row outlives n buffers of input with a chance of exp(-n).
NEAR, SMALLEST_FOLLOWED_BUFFER = 13, 100
# An anchor costs as much as 50 plain rows do, so a small buffer does not get one each time.
LEAST_ROWS_PER_ANCHOR = 1000

# A job may delete the shards that it has finished, or have a function that refuses a row twice.
# Anything else, such as a lost connection, is raised: the job's next start may be exact.
_REFUSALS = (AssertionError, FileNotFoundError, LookupError, ValueError)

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


class ShuffleMark(ReplayMark):
    shuffle: ShuffleSettings
    yielded: int
    anchors: list[Anchor]  # Oldest first.
    done: bool


class ShuffleCursor(Cursor[ShuffleMark]):
    """Runs one pass of a shuffle, from the loaded mark if there is one."""

    def __init__(self, patch_id: str, shuffle: Any, upstream: Upstream, *, arrow: bool) -> None:
        super().__init__(patch_id, shuffle)
        self._patch_id = patch_id
        self._upstream = upstream
        self._arrow = arrow
        self._settings: ShuffleSettings = {
            "buffer_size": int(shuffle.buffer_size),
            "seed": zlib.crc32(repr(shuffle.generator.bit_generator.state).encode()),
            "format": "arrow" if arrow else "python",
        }
        self._done = False

    def mark(self) -> ShuffleMark:
        # Kept lean: upstream copies the state after each row of a tiny buffer.
        run, yielded = self._run, self._run.yielded.count
        return {
            "shuffle": self._settings,
            "yielded": yielded,
            "anchors": run.saved_anchors(yielded),
            "done": self._done,
            "settled": run.is_between_rows(),
        }

    def row_chunks(self) -> Iterator[Iterable[Any]]:
        """Yield the rest of the pass, for `flatten`."""
        loaded, position = self.loaded, self.input_state()
        if loaded is None:
            obstacle = "" if at_start(position) else "it was saved without this patch, or edited"
        elif changed := " and ".join(self._changed_settings(loaded["shuffle"])):
            obstacle = f"its {changed} changed since it was saved"
        elif loaded["done"]:
            return
        else:
            obstacle = self._replay(loaded, position)
        if obstacle:
            warn_once(
                f"This shuffle cannot be resumed exactly by {self._patch_id}: {obstacle}. It goes "
                "on as it would without shimkit, and the rows that were in the buffer are skipped."
            )
        if obstacle or loaded is None:
            rng = self.node.generator.bit_generator.state
            self._start([Anchor(input=position, read=0, yielded=0, blanks=0, rng=rng)])
        self.publish()
        try:
            yield self._run.outputs
        finally:
            self._run.close()
        self._done = True

    def _changed_settings(self, saved: Mapping[str, object]) -> list[str]:
        return [name for name, now in self._settings.items() if saved[name] != now]

    def _start(self, anchors: list[Anchor]) -> None:
        shuffle = shallow_copy(self.node, ex_iterable=self.source)
        self._run = _ShuffleRun(shuffle, self._upstream, self._arrow, anchors, self.input_state)

    def _replay(self, loaded: ShuffleMark, position: State) -> str:
        """Rebuild the buffer, or say why that failed and leave the input at `position`."""
        anchors = list(loaded["anchors"])
        try:
            while anchors:
                catch_up = functools.partial(self._catch_up, anchors, position, loaded["yielded"])
                if not catch_up(defer_maps=not self._arrow):
                    self._run.close()
                    catch_up(defer_maps=False)
                if not self._run.placeholders:
                    return ""
                self._run.close()
                anchors.pop()
                if anchors:
                    _logger.info("%s: a row stayed long: replaying further back", self._patch_id)
        except PositionMissedError:
            self._run.close()
            if is_being_replayed(self.node):
                raise
            return "its input is not what it was, as under a filter that remembers or draws rows"
        except _REFUSALS as error:
            if is_being_replayed(self.node) or not hasattr(self, "_run"):
                raise
            self._run.close()
            obstacle = f"its input cannot be read again ({describe(error)})"
        else:
            obstacle = f"a row has stayed in it for over {FAR} buffers of input"
        self.source = self.node.ex_iterable
        self.rewind_input(position)
        return obstacle

    def _catch_up(
        self, anchors: list[Anchor], position: State, yielded: int, *, defer_maps: bool
    ) -> bool:
        """Run from the last anchor. Return False if the maps should not have been deferred."""
        # Only a replay from the start of the pass can give a function its first draws again.
        maps = DeferredMaps(watch_random_draws=not anchors[-1]["read"])
        prepare = maps.start if defer_maps else None
        with contextlib.closing(maps):
            with self.replaying(anchors[-1]["input"], position, prepare):
                self._start(anchors)
                self._run.catch_up(yielded, maps.discard)
            return bool(self._run.placeholders) or maps.finish()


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
        self._rows_per_anchor = max(self._size // 2, LEAST_ROWS_PER_ANCHOR)
        self._input_state = input_state
        self._anchors = list(anchors)
        # No row in the buffer is older than `_oldest`. The replay proves that of the first anchor.
        self._read = self._oldest = start["read"]
        self.placeholders = start["blanks"]
        self.yielded = ItemCounter(start["yielded"])
        # Rows yielded beyond one for each item; only merged tables have any.
        self._extra_rows = start["read"] - start["blanks"] - start["yielded"]
        self._rows = None
        if self._size >= SMALLEST_FOLLOWED_BUFFER:
            self._rows = BufferedRows(int(self._size), first=start["read"] - start["blanks"])
        self._rng = _WatchedGenerator(shuffle.generator, start["rng"], self.yielded, self._rows)

        self._source = shuffle.ex_iterable.iter_arrow() if arrow else iter(shuffle.ex_iterable)
        merges = arrow and _merges_tables(shuffle, upstream)
        feed = self._feed_tables() if merges else flatten(self._feed_items())
        shuffled = upstream(
            shallow_copy(shuffle, ex_iterable=_FixedInput(feed), generator=self._rng)
        )
        self._shuffled: Any = shuffled
        self._was_between_rows = False
        self.outputs = self.yielded.over(self._count_tables(shuffled) if merges else shuffled)

    def saved_anchors(self, yielded: int) -> list[Anchor]:
        """Return the first anchor, and the last before the oldest row in the buffer."""
        anchors, oldest = self._anchors, self._oldest
        if not self._rows:
            oldest = (yielded if yielded > self._read else self._read) - NEAR * self._size
        near = len(anchors) - 1
        while near and anchors[near]["read"] > oldest and anchors[near]["read"] > self._oldest:
            near -= 1
        return [anchors[0], anchors[near]] if near else anchors[:1]

    def is_between_rows(self) -> bool:
        """Say whether the shuffle waits to be asked, and is not reading or broken off in a read."""
        if inspect.isgenerator(self._shuffled):
            return inspect.getgeneratorstate(self._shuffled) == inspect.GEN_SUSPENDED
        return self._was_between_rows

    def catch_up(self, yielded: int, discard: Callable[[object], None]) -> None:
        """Discard what was yielded before the save."""
        for _, content in itertools.islice(self.outputs, yielded - self.yielded.count):
            if content is _PLACEHOLDER:
                self.placeholders -= 1
            discard(content)
        if self.yielded.count != yielded:
            raise PositionMissedError

    def close(self) -> None:
        """Let go of the buffer and the input.

        The input may have prefetching threads. They have to stop before its state is rewound, and
        stopping them from the cycle collector can deadlock.
        """
        if inspect:  # Python clears the modules before it closes a pass that is left at exit.
            self._was_between_rows = self.is_between_rows()
        self.outputs = self._source = self._shuffled = iter(())

    def _feed_items(self) -> Iterator[Iterable[Any]]:
        yield itertools.repeat((0, _PLACEHOLDER), self.placeholders)
        while True:
            yield itertools.islice(self._source, self._rows_per_anchor - 1)
            if (last := next(self._source, None)) is None:
                return
            yield (last,)
            self._advance(self._rows_per_anchor)

    def _feed_tables(self) -> Iterator[Any]:
        """Feed a shuffle that merges tables: here a placeholder is a row with a flag column."""
        import numpy as np

        def flagged(table: Any, is_placeholder: bool) -> Any:
            return table.append_column(_IS_PLACEHOLDER, [np.full(len(table), is_placeholder)])

        to_feed = has_placeholders = self.placeholders
        for key, table in self._source:
            if to_feed and len(table):
                yield key, flagged(table.take(np.zeros(to_feed, dtype=int)), True)
                to_feed = 0
            yield key, flagged(table, False) if has_placeholders else table
            self._advance(len(table))

    def _count_tables(self, outputs: Iterable[Any]) -> Iterator[Any]:
        has_flags = self.placeholders > 0
        for key, table in outputs:
            self._extra_rows += len(table) - 1
            if has_flags:
                if self.placeholders:
                    self.placeholders -= int(table[_IS_PLACEHOLDER].to_numpy().sum())
                yield key, table.drop_columns(_IS_PLACEHOLDER)
            else:
                yield key, table

    def _advance(self, rows: int) -> None:
        """Count rows that the shuffle has taken in, and set an anchor if one is due."""
        self._read += rows
        size, interval = max(self._size, 1), self._rows_per_anchor
        if self._read // interval == self._anchors[-1]["read"] // interval:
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
        if self._rows:
            self._oldest = max(self._oldest, self._rows.oldest(self._read))


class _WatchedGenerator:
    """The shuffle's random generator, able to say from where a replay has to draw again."""

    def __init__(
        self, generator: Any, state: State, yielded: ItemCounter, rows: BufferedRows | None
    ) -> None:
        self._generator = copy.deepcopy(generator)
        self._generator.bit_generator.state = state
        self._rows = rows
        if rows is None:  # It is called for each row, at buffer_size=1.
            vars(self)["permutation"] = self._generator.permutation
        self._yielded = yielded
        self._before_draw: tuple[State, int] | None = None

    def __deepcopy__(self, memo: object) -> "_WatchedGenerator":
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)

    def integers(self, *args: Any, **kwargs: Any) -> Any:
        # Up to 5.0, slots are drawn many at a time, ahead of their use.
        self._before_draw = (self._generator.bit_generator.state, self._yielded.count)
        slots = self._generator.integers(*args, **kwargs)
        if self._rows:
            self._rows.note_slots(slots)
        return slots

    def permutation(self, length: int) -> Any:
        order = self._generator.permutation(length)
        if self._rows:
            self._rows.note_order(order)
        return order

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
