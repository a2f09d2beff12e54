"""Works out which rows a `take(n)` or a `skip(n)` will count, without reading any.

They are set by the shards that the step is given, their order, the seeds below it and its part of
`n`. Steps are recognised by what they are made of, as upstream copies and rebuilds them freely.
"""

import functools
import inspect
import sys
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from shimkit._streams.pipeline import MODULE, copy_nodes, shallow_copy, steps
from shimkit._streams.steps import random_state, shards_of


class Cut(NamedTuple):
    """The first `n` rows of a stream. A `take` and a `skip` with equal cuts split that stream."""

    n: int
    shards: frozenset[Hashable]
    steps: frozenset[Hashable]

    @classmethod
    def of(cls, step: Any) -> "Cut":
        below = step.ex_iterable
        shards = _shared(frozenset(map(_describe, shards_of(below))))
        return cls(step.n, shards, frozenset(map(_describe_step, steps(below))))

    def is_or_has(self, other: "Cut") -> bool:
        """Say whether `other` is this cut, or what `shard()` or a shuffle has made of it."""
        if not (other.shards < self.shards and other.steps <= self.steps):
            return other == self
        return any(abs(other.n - self.n / parts) < 1 for parts in range(2, len(self.shards) + 1))


@functools.lru_cache(maxsize=16)
def _shared(shards: frozenset[Hashable]) -> frozenset[Hashable]:
    """A job may cut one stream at a thousand places, and the stream have 25,000 shards."""
    return shards


class Selection(NamedTuple):
    """The first `n` rows of these shards, in this order, under these seeds."""

    n: int
    shards: tuple[Hashable, ...]
    random_states: tuple[str, ...]


Selections = dict[Hashable, Selection]  # For each shard, the selection that it goes into.


def disagree(these: Selections, those: Selections) -> bool:
    return any(these[shard] != those[shard] for shard in these.keys() & those.keys())


class _Flag(int):
    """A bool that can be told from others. Upstream hands it on when it rebuilds a step."""


def selections(dataset: Any, cut_steps: list[Any], *, epoch: int, workers: int) -> Selections:
    """Have upstream prepare a pass over a copy of `dataset`, and see what became of `cut_steps`."""
    root = copy_nodes(dataset._ex_iterable)
    for step, its_copy in zip(steps(dataset._ex_iterable), steps(root), strict=True):
        if any(step is each for each in cut_steps):
            flag = _Flag(step.block_sources_order_when_shuffling)
            its_copy.block_sources_order_when_shuffling = flag
    duplicate = shallow_copy(dataset, _ex_iterable=root, _epoch=epoch, _starting_state_dict=None)
    del duplicate._state_dict  # As while a dataset is built, so that no patch sees a pass in this.
    found: Selections = {}
    for share in _shares(duplicate._prepare_ex_iterable_for_iteration(), workers):
        for step in steps(share):
            if isinstance(getattr(step, "block_sources_order_when_shuffling", None), _Flag):
                shards = tuple(map(_describe, shards_of(step))) or (None,)
                seeds = tuple(filter(None, map(random_state, steps(step))))
                found |= dict.fromkeys(shards, Selection(step.n, shards, seeds))
    return found


def _shares(pipeline: Any, workers: int) -> Iterator[Any]:
    if not workers:
        yield pipeline
    reseed = getattr(sys.modules[MODULE], "shift_ex_examples_rngs", None)
    running = min(workers, pipeline.num_shards)
    for index in range(running):
        share = pipeline.shard_data_sources(running, index, contiguous=False)
        yield reseed(copy_nodes(share), index) if reseed else share


def _describe_step(step: Any) -> Hashable:
    names = ("function", "fn_kwargs", "generate_examples_fn", "generate_tables_fn")
    options = {k: v for k, v in getattr(step, "kwargs", {}).items() if not isinstance(v, list)}
    held = tuple(_describe(getattr(step, name, None)) for name in names)
    return type(step).__name__, held, _describe(options), random_state(step)


def _describe(value: Any, depth: int = 4) -> Hashable:
    """Return something small that a deep copy of `value` has too, and most other values do not."""
    if isinstance(value, str | bytes | int | float | range):
        return hash(value)
    if inspect.isfunction(value):
        return id(value)
    if inspect.ismethod(value):  # A builder's, whose id covers its files or its generator.
        return getattr(value.__self__, "config_id", None)
    if isinstance(value, functools.partial):
        value = (value.func, value.args, value.keywords)
    elif type(value).__name__ in ("FilesIterable", "ArchiveIterable"):
        value = value.args
    elif isinstance(value, dict) and len(value) < 100:
        value = list(value.values())
    if isinstance(value, list | tuple) and depth:
        return len(value), *(_describe(item, depth - 1) for item in (*value[:3], *value[-1:]))
    is_dataset = isinstance(value, sys.modules["datasets"].Dataset)
    return str(value._fingerprint) if is_dataset else type(value).__name__
