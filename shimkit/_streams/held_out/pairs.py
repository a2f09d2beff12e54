"""Pairs a `take(n)` with the `skip(n)` of the same stream, and tags the steps of both.

Streams are recognised by what they are made of, as a job may build one twice. A cut is counted from
the start of the stream, so `base.skip(10).take(5)` pairs with `base.skip(15)`.
"""

import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shimkit._streams.pipeline import copy_nodes, inputs, is_a, shallow_copy, steps
from shimkit._streams.steps import SKIP, TAKE, is_skip_or_take, random_state, shards_of

_FLAG = "block_sources_order_when_shuffling"
_DESCRIBED = ("ex_iterable", "ex_iterables", "generator")
_MOST_PAIRS = 1000  # A job may call take() on new streams for ever.


class Layout(NamedTuple):
    """A stream, and how it is read."""

    root: Any
    settings: dict[str, Any]  # The other arguments of its `IterableDataset`.
    epoch: int = 0
    workers: int = 0

    @classmethod
    def of(cls, dataset: Any, epoch: int = 0, workers: int = 0) -> "Layout":
        names = ("info", "formatting", "shuffling", "distributed")
        held = {name: getattr(dataset, f"_{name}", None) for name in names}
        settings = {name: value for name, value in held.items() if value is not None}
        return cls(copy_nodes(dataset._ex_iterable), settings, epoch, workers)


@dataclass(eq=False)
class Pair:
    formatting: Any  # Of the first half. From 5.1.0 on, the order of a shuffle depends on it.
    halves: set[str] = field(default_factory=set)
    # Of one half that was read before the other was made. What it delivered cannot be taken back.
    earlier_layout: Layout | None = None
    was_read_early: bool = False  # This outlasts the layout, which goes with its stream.
    # Or else its streams only look alike, and one may not be read in the place of another.
    has_one_base: bool = True
    take_starts_at: int = 0  # As in `base.skip(10).take(5)`.
    follows_another: bool = False  # A take without a skip, that has to count as another pair does.

    @property
    def has_both_halves(self) -> bool:
        return len(self.halves) == 2

    @property
    def is_complete(self) -> bool:
        return self.has_both_halves or self.follows_another

    def add(self, half: str) -> None:
        """Without knowing what the first half has delivered, both are left as upstream has them."""
        if self.earlier_layout or not self.was_read_early:
            self.halves.add(half)

    def __deepcopy__(self, memo: object) -> "Pair":
        return self


@dataclass(eq=False)
class Cut:
    """One call of `take` or `skip`."""

    pair: Pair
    layout: Layout


class Sharing(NamedTuple):
    """One sharing out of a step's shards: between ranks, between workers, or by `shard()`."""

    whole: Any
    shares: int
    share: int
    contiguous: bool


class Tag(int):
    """Stands in for a step's bool, the only attribute that upstream keeps and never saves."""

    cut: Cut
    sharings: tuple[Sharing, ...] = ()
    plans: Any = None  # Only in the steps of a pass whose rows are changed.

    def __reduce__(self) -> tuple[Any, ...]:
        if self.cut.pair.is_complete:
            return Tag, (int(self),), vars(self)
        return bool, (int(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tag":
        memo[id(self)] = duplicate = Tag(self)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate


def tag_of(step: Any) -> Tag | None:
    flag = getattr(step, _FLAG, None)
    return flag if isinstance(flag, Tag) else None


def is_paired(step: Any) -> bool:
    return (tag := tag_of(step)) is not None and tag.cut.pair.is_complete


def retagged(step: Any, **changes: Any) -> Any:
    tag = Tag(old := getattr(step, _FLAG))
    vars(tag).update(vars(old), **changes)
    return shallow_copy(step, **{_FLAG: tag})


class _Place(NamedTuple):
    stream: Hashable
    row: int


# With the stream that was cut last.
_pairs: dict[_Place, tuple[Pair, weakref.ref[Any]]] = {}


def note_cut(base: Any, result: Any) -> None:
    step = result._ex_iterable
    place, layout = _place_of(step, base._distributed), Layout.of(result)
    pair, last_base = _pairs.pop(place, (None, None))
    half = type(step).__name__
    is_over = pair and (pair.has_both_halves or (pair.was_read_early and half in pair.halves))
    if pair is None or (is_over and last_base and last_base() is not base):
        pair = Pair(base._formatting)
    elif not (last_base and _have_the_same_steps(last_base(), base)):
        pair.has_one_base, pair.earlier_layout = False, None
    _pairs[place] = pair, weakref.ref(base, functools.partial(_let_go, place, pair))
    if len(_pairs) > _MOST_PAIRS:
        _pairs.pop(next(iter(_pairs)), None)
    pair.add(half)
    if is_a(step, TAKE):
        pair.take_starts_at = place.row - step.n
    _include_lone_takes(place.stream)
    tag = Tag(getattr(step, _FLAG))
    tag.cut = Cut(pair, layout)
    layout.settings["formatting"] = pair.formatting
    for each in (step, layout.root):
        setattr(each, _FLAG, tag)


def _include_lone_takes(stream: Hashable) -> None:
    """Those are a take of some of the held-out rows, and the last of a stream's pages.

    A longer take after the skip only caps the training half, whose readers keep to their shards.
    """
    cuts = [(at.row, pair) for at, (pair, _) in list(_pairs.items()) if at.stream == stream]
    ends = (row for row, pair in cuts if pair.has_both_halves and not pair.earlier_layout)
    held_out = max(ends, default=0)
    for row, pair in cuts:
        is_near = row < held_out or (pair.take_starts_at == held_out and row <= 2 * held_out)
        if is_near and pair.halves == {TAKE} and not pair.was_read_early:
            pair.follows_another = True


def note_reading(pair: Pair, layout: Layout) -> None:
    pair.was_read_early = True
    if pair.has_one_base and any(
        each is pair and base() is not None for each, base in list(_pairs.values())
    ):
        pair.earlier_layout = layout


def _let_go(place: _Place, pair: Pair, _: object) -> None:
    """A layout holds its stream's data, and nothing more is cut from a stream that is gone."""
    if pair.has_both_halves:
        _pairs.pop(place, None)
    else:
        pair.earlier_layout = None


def _have_the_same_steps(one: Any, other: Any) -> bool:
    """Compare all that the description of a cut leaves out, such as a function's own settings."""
    if one is None or one is other:
        return one is other
    both = zip(steps(one._ex_iterable), steps(other._ex_iterable), strict=True)
    try:
        return all(_settings(this) == _settings(that) for this, that in both)
    except (RuntimeError, ValueError):  # Arrays and tensors have no one answer.
        return False


def _settings(step: Any) -> dict[str, Any]:
    held = vars(step) if inputs(step) else {}
    return {name: held[name] for name in held if name[0] != "_" and name not in _DESCRIBED}


def _place_of(cut: Any, split: Any) -> _Place:
    row, root = cut.n, cut.ex_iterable
    while is_skip_or_take(root) and root.split_when_sharding == cut.split_when_sharding:
        row, root = (row + root.n if is_a(root, SKIP) else min(row, root.n)), root.ex_iterable
    shards = hash(tuple(map(_describe, shards_of(root))))
    return _Place((repr(split), shards, hash(tuple(map(_describe_step, steps(root))))), row)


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
