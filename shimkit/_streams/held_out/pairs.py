"""Pairs a `take(n)` with the `skip(n)` of the same stream, and tags the steps of both.

Streams are recognised by what they are made of, as a job may build one twice.
"""

import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shimkit._streams.pipeline import copy_nodes, inputs, shallow_copy, steps
from shimkit._streams.steps import random_state, shards_of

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
    # Or else its streams only look alike, and one may not be read in the place of another.
    has_one_base: bool = True

    @property
    def is_complete(self) -> bool:
        return len(self.halves) == 2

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


# By the description of a cut, with the stream that was cut last.
_pairs: dict[Hashable, tuple[Pair, weakref.ref[Any]]] = {}


def note_cut(base: Any, result: Any) -> None:
    step = result._ex_iterable
    description, layout = _describe_cut(base, step.n), Layout.of(result)
    pair, last_base = _pairs.pop(description, (None, None))
    if pair is None or (pair.is_complete and last_base and last_base() is not base):
        pair = Pair(base._formatting)
    elif not (last_base and _have_the_same_steps(last_base(), base)):
        pair.has_one_base, pair.earlier_layout = False, None
    _pairs[description] = pair, weakref.ref(base, functools.partial(_let_go, description, pair))
    if len(_pairs) > _MOST_PAIRS:
        _pairs.pop(next(iter(_pairs)), None)
    pair.halves.add(type(step).__name__)
    tag = Tag(getattr(step, _FLAG))
    tag.cut = Cut(pair, layout)
    layout.settings["formatting"] = pair.formatting
    for each in (step, layout.root):
        setattr(each, _FLAG, tag)


def note_reading(pair: Pair, layout: Layout) -> None:
    if pair.has_one_base and any(
        each is pair and base() is not None for each, base in list(_pairs.values())
    ):
        pair.earlier_layout = layout


def _let_go(description: Hashable, pair: Pair, _: object) -> None:
    """A layout holds its stream's data, and nothing more is cut from a stream that is gone."""
    if pair.is_complete:
        _pairs.pop(description, None)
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


def _describe_cut(base: Any, n: int) -> Hashable:
    root = base._ex_iterable
    shards = hash(tuple(map(_describe, shards_of(root))))
    return n, repr(base._distributed), shards, hash(tuple(map(_describe_step, steps(root))))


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
