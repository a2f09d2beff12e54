"""Gives each `take` or `skip` that would count the wrong rows something else to read.

A `skip` reads its own shards, less their prefixes. A `take`, and a `skip` whose stream cannot be
divided so, read the whole stream as one reader would, and the readers take turns at its rows.
"""

import functools
import itertools
import logging
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from shimkit._core.patch import Upstream
from shimkit._streams.held_out.layouts import Counting, countings, countings_in, path_of
from shimkit._streams.held_out.pairs import Cut, Sharing, is_paired, retagged, tag_of
from shimkit._streams.held_out.prefixes import Prefixes
from shimkit._streams.pipeline import (
    CONCATENATION,
    MODULE,
    State,
    copy_nodes,
    is_a,
    shallow_copy,
    steps,
)
from shimkit._streams.steps import SHUFFLE, SKIP, TAKE, random_state

_SMALL_TAKE = 10_000  # Reading so many rows in each reader is not worth a line in the log.
_logger = logging.getLogger("shimkit")

_Item = tuple[Any, Any]
_Turns = dict[int, set[int]]  # For each length of a round, the places in it that are this reader's.


class Plan(NamedTuple):
    input: Any
    turns: _Turns | None = None  # None: every row.
    leftovers: Callable[[bool], Iterable[_Item]] = lambda as_tables: ()

    def start(self, step: Any, init_state: Upstream) -> State:
        """Set a step up for a pass, and return its state, which has the keys of upstream's."""
        step._interleaved = copy_nodes(self.input)  # Upstream's name for the input of one pass.
        state: State = init_state(shallow_copy(step, ex_iterable=step._interleaved))
        step._state_dict = state
        return state

    def item_chunks(self, step: Any, *, as_tables: bool) -> Iterator[Iterable[_Item]]:
        """Yield the rest of the step's pass, for `flatten`."""
        source, state = step._interleaved, step._state_dict
        if as_tables and not source.iter_arrow:
            items = sys.modules[MODULE]._convert_to_arrow(source, batch_size=1)
        else:
            items = source.iter_arrow() if as_tables else source
        # Upstream's one counter: here, of the rows that were dealt, or of the leftovers used.
        counter = next(key for key in ("skipped", "taken", "num_taken") if key in state)
        if self.turns is not None:
            yield _in_turn(items, self.turns, state, counter, as_tables)
            return
        yield items
        for item in itertools.islice(self.leftovers(as_tables), state[counter], None):
            state[counter] += 1
            yield (item,)


def _in_turn(
    items: Iterable[_Item], turns: _Turns, state: State, counter: str, as_tables: bool
) -> Iterator[_Item]:
    for key, item in items:
        first = state[counter]
        state[counter] = end = first + (len(item) if as_tables else 1)
        ours = [i - first for i in range(first, end) if any(i % n in turns[n] for n in turns)]
        if ours:
            yield key, item.take(ours) if as_tables else item


def plan_of(step: Any) -> Plan | None:
    tag = tag_of(step)
    return tag.plans.get((tag.cut, path_of(tag))) if tag is not None and tag.plans else None


def with_plans(root: Any, plans: dict[Hashable, Plan]) -> Any:
    """Copy a pipeline for one pass. Its steps find their plans after any sharing out."""
    if hasattr(root, "ex_iterables"):
        return shallow_copy(root, ex_iterables=[with_plans(e, plans) for e in root.ex_iterables])
    if not hasattr(root, "ex_iterable"):
        return root
    root = shallow_copy(root, ex_iterable=with_plans(root.ex_iterable, plans))
    return retagged(root, plans=plans) if is_paired(root) else root


def make_plans(readers_countings: list[Counting], epoch: int) -> dict[Hashable, Plan]:
    """Return a plan for each of one reader's steps that would not count the held-out rows."""
    plans: dict[Hashable, Plan] = {}
    definitions = functools.cache(_Definition)
    whole_reads: dict[Hashable, _Turns] = {}
    for counting in (each for each in readers_countings if is_paired(each.step)):
        step, cut = counting.step, counting.tag.cut
        key, definition = (cut, counting.path), definitions(cut)
        parts, sharings = definition.parts_for(counting)
        if len(parts) == 1 and counting.counts_the_same_as(parts[0]):
            continue
        prefixes = definition.prefixes(parts[0]) if len(parts) == 1 and is_a(step, SKIP) else None
        if prefixes and prefixes.fits(sharings[0].whole if sharings else step):
            plans[key] = _own_shards(step, prefixes, sharings)
            continue
        # A concatenation makes a step of each shard. The first of them reads for all.
        group = cut, *map(id, parts)
        if group in whole_reads:
            plans[key] = Plan(sys.modules[MODULE].ExamplesIterable(tuple, {}))
        else:
            whole_reads[group] = defaultdict(set)
            plans[key] = Plan(_whole_stream(counting, parts, epoch), whole_reads[group])
        place, length = _turn(sharings)
        whole_reads[group][length].add(place)
        if length > 1 and not place and not epoch:
            _report_cost(step, readers=length)
    return plans


def _report_cost(step: Any, readers: int) -> None:
    if is_a(step, SKIP) or step.n > _SMALL_TAKE:
        _logger.warning(
            "datasets-held-out-leak: each of %d readers reads all of %s(%d) and keeps its part, so "
            "that the halves share no row. Put costly steps, and any mixing, after that call.",
            readers,
            "skip" if is_a(step, SKIP) else "take",
            step.n,
        )


class _Definition:
    """The countings whose first rows are the held-out ones: one, or one for each share."""

    def __init__(self, cut: Cut) -> None:
        self._pair = cut.pair
        self._layout = cut.pair.earlier_layout or cut.layout
        self._parts_of = functools.cache(self._countings)
        self._prefixes: dict[int, Prefixes | None] = {}

    def _countings(self, rank: int | None) -> list[Counting]:
        return [each for each in countings(self._layout, rank) if each.tag.cut.pair is self._pair]

    def parts_for(self, reader: Counting) -> tuple[list[Counting], Sequence[Sharing]]:
        """Return the parts that a reader has a share in, and how those are shared out."""
        parts, split = self._parts_of(None), self._layout.settings.get("distributed")
        is_own_rank = any(part.path[:1] in ((), reader.path[:1]) for part in parts)
        if split and not is_own_rank:
            ranks = range(split.world_size)
            parts = list({p.path: p for rank in ranks for p in self._parts_of(rank)}.values())
        for depth, (shares, share, _) in enumerate(reader.path):
            if not all(len(p.path) > depth and p.path[depth][0] == shares for p in parts):
                return parts, reader.tag.sharings[depth:]
            parts = [part for part in parts if part.path[depth][1] == share]
        return parts, ()

    def prefixes(self, part: Counting) -> Prefixes | None:
        if id(part) not in self._prefixes:
            self._prefixes[id(part)] = None if _plans_below(part) else Prefixes(part)
        return self._prefixes[id(part)]


def _plans_below(part: Counting) -> dict[Hashable, Plan]:
    """The stream that was cut may itself be one half of another."""
    return make_plans(countings_in(part.step.ex_iterable, part.reads_tables), epoch=0)


def _own_shards(step: Any, prefixes: Prefixes, sharings: Sequence[Sharing]) -> Plan:
    first = sharings[0] if sharings else None
    place, length = _turn(sharings[1:])

    def leftovers(as_tables: bool) -> Iterable[_Item]:
        return itertools.islice(prefixes.leftovers(first, as_tables), place, None, length)

    return Plan(prefixes.rest_of(step, first), leftovers=leftovers)


def _turn(sharings: Sequence[Sharing]) -> tuple[int, int]:
    """Return a reader's place in a round of all readers, and the length of that round."""
    place, length = 0, 1
    for sharing in sharings:
        place, length = place + length * sharing.share, length * sharing.shares
    return place, length


def _whole_stream(reader: Counting, parts: list[Counting], epoch: int) -> Any:
    import numpy as np

    module = sys.modules[MODULE]
    half = getattr(module, SKIP if is_a(reader.step, SKIP) else TAKE)
    halves = [half(with_plans(p.step.ex_iterable, _plans_below(p)), p.step.n) for p in parts]
    stream = getattr(module, CONCATENATION)(halves) if halves[1:] else halves[0]
    keeps_format = parts[0].depends_on_format
    if keeps_format and not parts[0].reads_tables:
        stream = module.MappedExamplesIterable(stream, module.identity_func)
    shuffle = next((step for step in steps(stream) if is_a(step, SHUFFLE)), None)
    if shuffle and epoch:  # The stream's own shuffle has the order of epoch 0.
        rng = np.random.default_rng([epoch, zlib.crc32(random_state(shuffle).encode())])
        stream = getattr(module, SHUFFLE)(_row_by_row(stream), shuffle.buffer_size, rng)
    if keeps_format and stream.iter_arrow:  # This reads tables, whatever it is asked for.
        stream = module.FormattedExamplesIterable(_row_by_row(stream), None, None, {})
    return stream


def _row_by_row(step: Any) -> Any:
    rebatched = sys.modules[MODULE].RebatchedArrowExamplesIterable
    return rebatched(step, batch_size=1) if step.iter_arrow else step
