"""Lets each reader of a `skip(n)` keep to its own shards, as it would without the cure.

To give its first `n` rows, a stream reads the first rows of some shards: their *prefixes*. Say that
`n` is 100 and a shuffle holds 1,000 rows. Then 1,100 rows of the first shard are read. Whoever has
that shard starts it at row 1,100, and the 1,000 *leftover* rows come at the end of its pass.

That rank would have 100 rows fewer than the others, where upstream has each skip as many. So each
of the others gives up the first rows of one of its shards, and those join the leftovers.
"""

import functools
import inspect
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, cast

from shimkit._streams.held_out.layouts import Counting, reader_name, shard_key, shard_keys
from shimkit._streams.held_out.pairs import Sharing
from shimkit._streams.pipeline import CONCATENATION, MODULE, inputs, is_a, shallow_copy
from shimkit._streams.steps import SHUFFLE, SKIP

# To even out more shares than this, a reader would have to open too many files.
_MOST_SHARES_TO_EVEN_OUT = 128
_ROWS_PER_SLICE = 100  # Or a prefix would be a whole row group.
# These give the same rows, or as good ones, for a stream in two parts as for the whole.
_DIVISIBLE = {
    CONCATENATION,
    SHUFFLE,
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
}

_Item = tuple[Any, Any]
_Window = Callable[[Hashable], tuple[int, int | None]]  # The rows to read of each shard.


def can_be_divided(step: Any, *, is_mixed: bool = False) -> bool:
    """Say whether a stream may be read as its prefixes, and apart from that as the rest."""
    name = type(step).__name__
    if reader_name(step):
        return name.removeprefix("ShuffledDataSources").removeprefix("Arrow") == "ExamplesIterable"
    is_known = name in _DIVISIBLE or (name == SKIP and not is_mixed)
    if name == "CyclingMultiSourcesExamplesIterable":
        is_known = step.stopping_strategy == "all_exhausted_without_replacement"
    counts_rows = getattr(step, "with_indices", False) or getattr(step, "drop_last_batch", False)
    if not is_known or counts_rows or inspect.iscoroutinefunction(getattr(step, "function", None)):
        return False
    is_mixed = is_mixed or hasattr(step, "ex_iterables")
    return all(can_be_divided(each, is_mixed=is_mixed) for each in inputs(step))


class _Deal(NamedTuple):
    given_up: dict[Hashable, int]  # By shard, the rows after its prefix.
    leftovers: dict[int, tuple[int, int | None]]  # By share, its range of them.


class Prefixes:
    """Those of one counting, which are measured when a row is first asked for."""

    def __init__(self, counting: Counting) -> None:
        self._counting = counting
        self._input = counting.step.ex_iterable
        self._deals: dict[int, _Deal] = {}
        self._has_shards_of: dict[int, bool] = {}

    def fits(self, whole: Any) -> bool:
        """Say whether a step has just these shards, each once."""
        if id(whole) not in self._has_shards_of:
            ours, its = Counter(shard_keys(self._input)), Counter(shard_keys(whole))
            fits = ours == its and len(ours) == ours.total() and can_be_divided(self._input)
            self._has_shards_of[id(whole)] = fits
        return self._has_shards_of[id(whole)]

    def rest_of(self, step: Any, sharing: Sharing | None) -> Any:
        """Return the input of a reader's `skip`, with each shard starting after its prefix."""

        def window(shard: Hashable) -> tuple[int, None]:
            return self._lengths[shard] + self._deal(sharing).given_up.get(shard, 0), None

        return _through(window, step.ex_iterable, keeps_skips=False)

    def leftovers(self, sharing: Sharing | None, as_tables: bool) -> Iterator[_Item]:
        """Return one share's leftover rows, each in a table of its own if `as_tables`."""
        lengths, deal = self._lengths, self._deal(sharing)
        if (span := deal.leftovers.get(sharing.share if sharing else 0)) is None:
            return iter(())

        def given_up(shard: Hashable) -> tuple[int, int]:
            return lengths[shard], lengths[shard] + deal.given_up.get(shard, 0)

        counting = self._counting
        reads_tables = counting.reads_tables if counting.depends_on_format else as_tables
        reads_tables = reads_tables and bool(self._input.iter_arrow)
        prefixes = _through(lambda shard: (0, lengths[shard]), self._input)
        rows = itertools.chain(
            itertools.islice(_rows(prefixes, reads_tables), counting.step.n, None),
            _rows(_through(given_up, self._input, keeps_skips=False), reads_tables),
        )
        return _converted(itertools.islice(rows, *span), reads_tables, as_tables)

    @functools.cached_property
    def _lengths(self) -> Counter[Hashable]:
        lengths: Counter[Hashable] = Counter()
        counted = _with_readers(self._input, functools.partial(_count, lengths), is_brief=True)
        n = self._counting.step.n
        # Dropping the iterator waits for the rows that threads fetch ahead, so all are counted.
        next(itertools.islice(_rows(counted, self._counting.reads_tables), n, n), None)
        return lengths.copy()

    def _deal(self, sharing: Sharing | None) -> _Deal:
        if sharing is None:
            return _Deal({}, {0: (0, None)})
        if id(sharing.whole) not in self._deals:
            self._deals[id(sharing.whole)] = self._new_deal(sharing)
        return self._deals[id(sharing.whole)]

    def _new_deal(self, sharing: Sharing) -> _Deal:
        whole, count, _, contiguous = sharing
        deal, start, n = _Deal({}, {}), 0, self._counting.step.n
        for index in range(count):
            share = whole.ex_iterable.shard_data_sources(count, index, contiguous=contiguous)
            shards = shard_keys(share)
            due = n // count + (index < n % count)
            owed = sum(self._lengths[shard] for shard in shards) - due
            if owed > 0:
                deal.leftovers[index] = start, start + owed
                start += owed
            elif shards and count <= _MOST_SHARES_TO_EVEN_OUT:
                deal.given_up[shards[0]] = -owed
        # Steps may drop rows or add some, so the last takes whatever there is.
        last = max(deal.leftovers, default=0)
        deal.leftovers[last] = deal.leftovers.get(last, (0, None))[0], None
        return deal


def _through(window: _Window, root: Any, *, keeps_skips: bool = True) -> Any:
    return _with_readers(root, functools.partial(_read_window, window), keeps_skips=keeps_skips)


def _with_readers(
    step: Any, wrapper: Callable[..., Any], *, keeps_skips: bool = True, is_brief: bool = False
) -> Any:
    """Copy a pipeline, without its states. Its sources read each shard through `wrapper`."""
    again = functools.partial(
        _with_readers, wrapper=wrapper, keeps_skips=keeps_skips, is_brief=is_brief
    )
    if name := reader_name(step):
        read = functools.partial(wrapper, getattr(step, name), bool(step.iter_arrow))
        # That pause, of seconds, is for a process that is about to exit.
        no_pause = {"_sleep_on_threads_shutdown": False} if is_brief else {}
        return shallow_copy(step, _state_dict=None, **{name: read}, **no_pause)
    if is_a(step, SKIP) and not keeps_skips:  # What it skips lies in the prefixes.
        return again(step.ex_iterable)
    if hasattr(step, "ex_iterable"):
        return shallow_copy(step, _state_dict=None, ex_iterable=again(step.ex_iterable))
    return shallow_copy(step, _state_dict=None, ex_iterables=list(map(again, step.ex_iterables)))


def _count(lengths: Counter[Hashable], read: Any, gives_tables: bool, /, **kwargs: Any) -> Any:
    shard = shard_key(read, kwargs)
    for key, item in read(**kwargs):
        starts = range(0, len(item), _ROWS_PER_SLICE) if gives_tables else ()
        for part in (item.slice(at, _ROWS_PER_SLICE) for at in starts) if gives_tables else [item]:
            lengths[shard] += len(part) if gives_tables else 1
            yield key, part


def _read_window(window: _Window, read: Any, gives_tables: bool, /, **kwargs: Any) -> Any:
    start, stop = window(shard_key(read, kwargs))
    if start == stop:
        return iter(())
    if gives_tables:
        return _slice_tables(read(**kwargs), start, sys.maxsize if stop is None else stop)
    return itertools.islice(read(**kwargs), start, stop)


def _slice_tables(tables: Iterator[_Item], start: int, stop: int) -> Iterator[_Item]:
    for key, table in tables:
        if start < (end := min(stop, len(table))):
            yield key, table.slice(start, end - start)
        start, stop = max(start - len(table), 0), stop - len(table)
        if stop <= 0:
            return


def _rows(step: Any, as_tables: bool) -> Iterable[_Item]:
    if not as_tables:
        return cast(Iterable[_Item], step)
    tables = step.iter_arrow()
    return ((key, table.slice(at, 1)) for key, table in tables for at in range(len(table)))


def _converted(rows: Iterator[_Item], are_tables: bool, to_tables: bool) -> Iterator[_Item]:
    module = sys.modules[MODULE]
    if are_tables and not to_tables:
        return ((key, module.PythonFormatter().format_row(table)) for key, table in rows)
    if to_tables and not are_tables:
        return cast(Iterator[_Item], module._convert_to_arrow(rows, batch_size=1))
    return rows
