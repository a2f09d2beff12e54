"""Works out which rows each `take` and `skip` of a pass would count, without reading any.

They are set by the shards that the step is given, their order, the seeds below it and its `n`.
"""

import sys
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from shimkit._streams.held_out.pairs import Layout, Tag, tag_of
from shimkit._streams.pipeline import MODULE, copy_nodes, inputs, is_a, shallow_copy, steps
from shimkit._streams.steps import SHUFFLE, random_state
from shimkit._streams.unseeded import follow_new_seeds

_VALUES = (str, bytes, int, float, type(None))


class Counting(NamedTuple):
    """A `take` or `skip` as one reader runs it."""

    step: Any
    tag: Tag
    reads_tables: bool

    @property
    def path(self) -> tuple[tuple[int, int, bool], ...]:
        return path_of(self.tag)

    @property
    def depends_on_format(self) -> bool:
        return self._seeds(True) != self._seeds(False)

    def counts_the_same_as(self, other: "Counting") -> bool:
        these, those = (
            (each.step.n, each.path, shard_keys(each.step), each._seeds(each.reads_tables))
            for each in (self, other)
        )
        return these == those

    def _seeds(self, reads_tables: bool) -> list[tuple[str, bool]]:
        # From 5.1.0 on, a shuffle has another order for tables than for rows.
        has_two_orders = hasattr(sys.modules[MODULE], "InterleavedShardsExamplesIterable")
        below = self.step.ex_iterable
        return [
            (seed, has_two_orders and as_tables and is_a(step, SHUFFLE))
            for step, as_tables in _with_formats(below, reads_tables and bool(below.iter_arrow))
            if (seed := random_state(step))
        ]


def path_of(tag: Tag) -> tuple[tuple[int, int, bool], ...]:
    return tuple((each.shares, each.share, each.contiguous) for each in tag.sharings)


def countings(layout: Layout, rank: int | None = None, worker: int | None = None) -> list[Counting]:
    """Have upstream prepare a pass over a copy. By default: the layout's rank, all workers."""
    module, settings = sys.modules[MODULE], dict(layout.settings)
    if rank is not None:
        settings["distributed"] = shallow_copy(settings["distributed"], rank=rank)
    dataset = module.IterableDataset(copy_nodes(layout.root), **settings)
    follow_new_seeds(dataset)
    dataset._epoch = layout.epoch
    del dataset._state_dict  # As while a dataset is built, so that no patch sees a pass in this.
    shares = [dataset._prepare_ex_iterable_for_iteration()]
    if layout.workers:
        whole, reseed = shares[0], getattr(module, "shift_ex_examples_rngs", lambda step, _: step)
        running = min(layout.workers, whole.num_shards)
        shares = [
            reseed(copy_nodes(whole.shard_data_sources(running, index, contiguous=False)), index)
            for index in range(running)
            if worker in (None, index)
        ]
    is_formatted = bool(dataset._formatting)
    return [each for share in shares for each in countings_in(share, is_formatted)]


def countings_in(root: Any, reads_tables: bool) -> list[Counting]:
    found = _with_formats(root, reads_tables and bool(root.iter_arrow))
    return [
        Counting(step, tag, as_tables)
        for step, as_tables in found
        if (tag := tag_of(step)) is not None
    ]


def _with_formats(step: Any, as_tables: bool) -> Iterator[tuple[Any, bool]]:
    """Walk a pipeline, and say of each step whether it is asked for tables or for rows."""
    yield step, as_tables
    if is_a(step, "MappedExamplesIterable"):
        as_tables = bool(step.iter_arrow)
    as_tables = as_tables or is_a(step, "FormattedExamplesIterable")
    for below in inputs(step):
        yield from _with_formats(below, as_tables and bool(getattr(below, "iter_arrow", None)))


def reader_name(source: Any) -> str:
    """Name the attribute that holds the function which reads one shard, if this is a source."""
    names = ("generate_examples_fn", "generate_tables_fn")
    return next((name for name in names if hasattr(source, name)), "")


def shard_keys(root: Any) -> list[Hashable]:
    """Tell the shards apart. The keys hold among the copies that one process makes of a stream."""
    return [
        shard_key(getattr(source, name), source.kwargs, index)
        for source in steps(root)
        if (name := reader_name(source))
        for index in range(source.num_shards)
    ]


def shard_key(read: object, kwargs: Mapping[str, Any], index: int = 0) -> Hashable:
    parts = (
        each[index : index + 1] if isinstance(each, list) else [each] for each in kwargs.values()
    )
    values = (value for part in parts for value in part)
    return id(read), *(value if isinstance(value, _VALUES) else (id(value),) for value in values)
