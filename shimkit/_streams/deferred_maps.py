"""Spares a shuffle's replay the `map` calls for the rows that it discards.

Nine in ten replayed rows leave the buffer again before the saved position. So the steps below the
shuffle that work row by row pass on an empty dict for each row, and keep its input. At the end they
are run, in order, on the rows that are left, and the dicts are filled in.

A function that keeps state, such as the row before, has to see every row. So the first rows are
mapped at once, and if that changes anything that the functions can reach, all the others are too.
The same goes for an input that does not keep, as when a generator fills one array for every row.
"""

import contextlib
import inspect
import itertools
import os
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from shimkit._core.patch import Patch, Upstream
from shimkit._state.checksum import checksum
from shimkit._state.fingerprint import fingerprint
from shimkit._streams.pipeline import (
    CONCATENATION,
    MODULE,
    flatten,
    running_inputs,
    shallow_copy,
    view_nodes,
)

_MAP, _FORMAT, _SELECT = (
    "MappedExamplesIterable",
    "FormattedExamplesIterable",
    "SelectColumnsIterable",
)
# These hand on every row of their inputs without a look at it.
_MIXES = {
    CONCATENATION,
    "CyclingMultiSourcesExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "RandomlyCyclingMultiSourcesExamplesIterable",
}
_ROWS_DONE = "previous_state_example_idx"
TRIAL_ROWS = 16

_Item = tuple[Any, dict[str, Any]]
_deferring: dict[int, tuple["DeferredMaps", "_Chain"]] = {}  # By the id of a chain's top step.


def allow_deferring(patch: Patch) -> None:
    for name in (_MAP, _FORMAT, _SELECT):
        patch.wraps(MODULE, f"{name}.__iter__")(_iterate)


def _iterate(upstream: Upstream, self: Any) -> Any:
    maps, chain = _deferring.get(id(self), (None, None))
    return flatten(maps.row_chunks(chain)) if maps and chain else upstream(self)


class _Waiting(NamedTuple):
    row: dict[str, Any]
    chain: "_Chain"
    item: _Item
    indices: list[int]


class DeferredMaps:
    """Those of one replay. Prefetching threads may call in at any time."""

    def __init__(self, *, watch_random_draws: bool) -> None:
        self._watch_random_draws = watch_random_draws
        self._chains: list[_Chain] = []
        self._waiting: dict[int, _Waiting] = {}  # By the id of the empty row.
        self._lock = threading.Lock()
        self._is_on = False
        self._rows = 0
        self._fingerprint: object = None
        self._first_inputs: dict[_Chain, tuple[dict[str, Any], object]] = {}

    def start(self, source: Any) -> None:
        """Defer the steps at the top of `source`, and of each input of a mix that is there."""
        self._chains, self._is_on = list(_chains_in(source)), True
        _deferring.update({id(chain.steps[0]): (self, chain) for chain in self._chains})

    def discard(self, row: object) -> None:
        self._waiting.pop(id(row), None)

    def finish(self) -> bool:
        """Map the rows that are left. Say whether that gives what mapping all in turn would."""
        with self._lock:
            has_skipped = self._is_on and self._rows > TRIAL_ROWS
            self._is_on = False
            if has_skipped and not self._have_inputs_kept():
                return False
            for waiting in self._waiting.values():
                waiting.chain.fill(waiting)
            return not has_skipped or self._take_fingerprint() == self._fingerprint

    def close(self) -> None:
        with self._lock:
            self._is_on = False
            self._waiting.clear()
        while self._chains:
            _deferring.pop(id(self._chains.pop().steps[0]), None)

    def row_chunks(self, chain: "_Chain") -> Iterator[Iterable[_Item]]:
        """Yield the rest of a chain's pass, for `flatten`."""
        items = chain.input_items()
        first_not_deferred: list[_Item] = []

        def deferred() -> Iterator[_Item]:
            for item in items:
                if (row := self._defer(chain, item)) is None:
                    first_not_deferred.append(item)
                    return
                yield item[0], row

        yield deferred()
        yield chain.run_on(itertools.chain(first_not_deferred, items))

    def _defer(self, chain: "_Chain", item: _Item) -> dict[str, Any] | None:
        with self._lock:
            if not self._is_on:
                return None
            waiting = _Waiting({}, chain, item, chain.count_row())
            self._rows += 1
            if self._rows > TRIAL_ROWS:
                self._waiting[id(waiting.row)] = waiting
            else:
                chain.fill(waiting)
            if chain not in self._first_inputs:
                self._first_inputs[chain] = item[1], _contents(item[1])
            if self._rows == 1:  # Not before: a function may set itself up on its first call.
                self._fingerprint = self._take_fingerprint()
            elif self._rows == TRIAL_ROWS:
                is_stateless = self._take_fingerprint() == self._fingerprint
                self._is_on = is_stateless and self._have_inputs_kept()
            return waiting.row

    def _have_inputs_kept(self) -> bool:
        return all(_contents(row) == before for row, before in self._first_inputs.values())

    def _take_fingerprint(self) -> object:
        held = [each for chain in self._chains for each in chain.functions]
        with contextlib.suppress(Exception):  # The user's objects may do anything.
            return fingerprint(*held, *(_global_generators() if self._watch_random_draws else ()))
        return object()


class _Chain:
    """Steps on top of each other that each make one row of one row. The last is a `map`."""

    def __init__(self, steps: list[Any]) -> None:
        self.steps = steps
        self._maps = [step for step in steps if type(step).__name__ == _MAP]
        self.functions = [each for step in self._maps for each in (step.function, step.fn_kwargs)]
        # Copies that map one row at a time, and leave the state alone.
        self._next_items: list[_Item] = []
        self._indices = indices = [0] * len(self._maps)
        top: Any = _Input(steps[-1].ex_iterable, iter(self._next_items.pop, None))
        for step in reversed(steps):
            top = shallow_copy(step, ex_iterable=top, _state_dict=None)
            if getattr(step, "with_indices", False):
                top.function = _with_index(step.function, indices, self._maps.index(step))
        self._outputs = iter(top)

    def input_items(self) -> Iterator[_Item]:
        self.steps[-1]._iter()  # Nothing runs, but the patches that follow its input take note.
        below: Iterable[_Item] = self.steps[-1].ex_iterable
        return iter(below)

    def count_row(self) -> list[int]:
        """Move the states on by one row, and return its index in each `map`."""
        indices = [step._state_dict[_ROWS_DONE] for step in self._maps]
        for step in self._maps:
            step._state_dict[_ROWS_DONE] += 1
        return indices

    def fill(self, waiting: _Waiting) -> None:
        self._next_items.append(waiting.item)
        self._indices[:] = waiting.indices
        waiting.row.update(next(self._outputs)[1])

    def run_on(self, items: Iterator[_Item]) -> Iterable[_Item]:
        """Have upstream's steps take over from their present states."""
        top: Iterable[_Item] = view_nodes(self.steps[0])
        last: Any = top
        for _ in self.steps[1:]:
            last = last.ex_iterable
        last.ex_iterable = _Input(last.ex_iterable, items)
        return top


class _Input:
    """Takes the place of a step, and gives these items."""

    iter_arrow = None

    def __init__(self, step: Any, items: Iterator[_Item]) -> None:
        self.is_typed, self.features, self._items = step.is_typed, step.features, items

    def __iter__(self) -> Iterator[_Item]:
        return self._items


def _chains_in(top: Any) -> Iterator[_Chain]:
    steps = [top]
    while _is_row_by_row(steps[-1]):
        steps.append(steps[-1].ex_iterable)
    below = steps.pop()
    while steps and type(steps[-1]).__name__ != _MAP:
        steps.pop()
    if steps:
        yield _Chain(steps)
    elif below is top and type(top).__name__ in _MIXES:
        for each in running_inputs(top):
            yield from _chains_in(each)


def _is_row_by_row(step: Any) -> bool:
    name = type(step).__name__
    if name == _MAP:
        return not (step.batched or step.iter_arrow or inspect.iscoroutinefunction(step.function))
    return name == _SELECT or (name == _FORMAT and not step.ex_iterable.iter_arrow)


def _with_index(function: Callable[..., Any], indices: list[int], at: int) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args[:-1], indices[at], **kwargs)


def _contents(row: dict[str, Any]) -> object:
    """Sum up a row, and the files that it names. One with an open file equals no other."""
    if any(isinstance(value, Iterator) for value in row.values()):
        return object()
    paths = [v for v in row.values() if isinstance(v, str | os.PathLike) and os.path.isfile(v)]
    return checksum(row), [(os.path.getmtime(path), os.path.getsize(path)) for path in paths]


def _global_generators() -> list[object]:
    numpy, torch = sys.modules["numpy"], sys.modules.get("torch")
    return [random.random, numpy.random.random.__self__, torch and torch.default_generator]
