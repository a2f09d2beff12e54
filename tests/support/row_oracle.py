"""The row oracle: all ranks and workers together deliver each row of a stream once.

What a pipeline must deliver comes from a model that knows only sets and counts. Where that is a
matter of definition, the model follows the newest release: a `skip(n)` or `take(n)` that comes
after the node split counts `n` in each share of the shards.
"""

import contextlib
import copy
import functools
import itertools
import random
from dataclasses import dataclass, replace
from unittest import mock

import datasets
import numpy as np
import pyarrow
from datasets.distributed import split_dataset_by_node
from datasets.iterable_dataset import ArrowExamplesIterable, ExamplesIterable
from torch.utils.data._utils import worker as torch_worker

from shimkit._core import settings
from shimkit._rigs.streams import shimkit_warnings
from shimkit._verify.oracles import Difference

SHARD_ROWS = 12  # Enough for any share to outlast a filter, a skip and a take.
TABLE_ROWS = 3
FEATURES = datasets.Features({"i": datasets.Value("int64")})


def _rows(shards):
    for shard in shards:
        yield from ((i, {"i": i}) for i in shard)


def _tables(shards, size):
    for shard in shards:
        for start in range(0, len(shard), size):
            yield shard[start], pyarrow.table({"i": list(shard[start : start + size])})


def source(kind, shards, first=0, rows=SHARD_ROWS, table_rows=TABLE_ROWS):
    """Return a stream that numbers its rows from `first`, built as upstream's loaders build one."""
    parts = [range(first + k * rows, first + (k + 1) * rows) for k in range(shards)]
    if kind == "arrow":
        node = ArrowExamplesIterable(_tables, {"shards": parts, "size": table_rows})
    else:
        node = ExamplesIterable(_rows, {"shards": parts})
    return datasets.IterableDataset(node, info=datasets.DatasetInfo(features=FEATURES))


def numbers(items):
    return [int(number) for item in items for number in np.ravel(item["i"])]


def new_warnings():
    """Collect shimkit's warnings, also those that this process has had before."""
    settings._warned.clear()
    return shimkit_warnings()


@contextlib.contextmanager
def in_worker(index, workers):
    """Make this process look like a DataLoader worker, so that upstream runs its worker code."""
    info = torch_worker.WorkerInfo(id=index, num_workers=workers, seed=0, dataset=None)
    with mock.patch.object(torch_worker, "_worker_info", info if workers else None):
        yield


def read_by_workers(stream, workers):
    """Return each worker's rows. As after a fork, each has a copy of the stream."""
    if not workers:
        return [numbers(stream)]
    shares = []
    for index in range(workers):
        with in_worker(index, workers):
            shares.append(numbers(copy.deepcopy(stream)))
    return shares


def _unchanged(rows):
    return rows


def _is_kept(number):
    return int(number) % 4 != 1


PLAIN_STEPS = {
    "map": lambda s: s.map(_unchanged),
    "map-batched": lambda s: s.map(_unchanged, batched=True, batch_size=5),
    "select": lambda s: s.select_columns("i"),
    "shuffle": lambda s: s.shuffle(seed=3, buffer_size=4),
    "arrow": lambda s: s.with_format("arrow"),
    "numpy": lambda s: s.with_format("numpy"),
    "torch": lambda s: s.with_format("torch"),
    "filter": lambda s: s.with_format(None).filter(_is_kept, input_columns="i"),
}
CUTS = {"skip-2": 2, "skip-5": 5, "take-4": 4}
CONCATENATIONS = {
    "concat-arrow-1": ("arrow", 1),
    "concat-arrow-2": ("arrow", 2),
    "concat-generator-1": ("generator", 1),
    "concat-generator-3": ("generator", 3),
}
# With a stream of the same shape, which ends at the same time; and with one that has to start over.
INTERLEAVINGS = ("interleave", "interleave-all")
MIXES = (*CONCATENATIONS, *INTERLEAVINGS)
STEPS = (*PLAIN_STEPS, *CUTS, *MIXES, "shard")


@dataclass(frozen=True)
class Case:
    """A pipeline and its readers. `split` among the steps is the node split."""

    kind: str
    shards: int
    steps: tuple
    ranks: int = 1
    workers: int = 0
    epoch: int = 0

    def __str__(self):
        readers = f"{self.ranks}x{self.workers}-epoch{self.epoch}"
        return "+".join([f"{self.kind}{self.shards}", *self.steps, readers])

    @property
    def halves(self):
        """A `shard` step keeps one of two halves. Both are read, as if by two jobs."""
        return (0, 1) if "shard" in self.steps else (0,)

    @property
    def streams(self):
        return list(itertools.product(self.halves, range(self.ranks)))

    def build(self, half=0, rank=0):
        stream = self._build(len(self.steps), half, rank, 0)
        stream.set_epoch(self.epoch)
        return stream

    def _build(self, length, half, rank, first):
        stream = source(self.kind, self.shards, first)

        def split(other):
            return split_dataset_by_node(other, rank, self.ranks)

        for at, step in enumerate(self.steps[:length]):
            if step in PLAIN_STEPS:
                stream = PLAIN_STEPS[step](stream)
            elif step in CUTS:
                stream = getattr(stream, step[:4])(CUTS[step])
            elif step == "split":
                stream = split(stream)
            elif step == "shard":
                stream = stream.shard(2, half)
            elif step == "interleave":
                twin = self._build(at, half, rank, first + _twin_offset(at))
                stream = _interleave([stream, twin])
            else:
                kind, shards = CONCATENATIONS.get(step, ("generator", 1))
                other = source(kind, shards, first + self._offset(at, half))
                pair = [stream, split(other) if "split" in self.steps[:at] else other]
                mix = datasets.concatenate_datasets if step in CONCATENATIONS else _interleave
                stream = mix(pair)
        return stream

    def _offset(self, at, half):
        return 200 * (at + 1) + 100 * (half if "shard" in self.steps[:at] else 0)

    def read(self):
        """Return the rows of each reader."""
        streams = [self.build(*each) for each in self.streams]
        return [rows for stream in streams for rows in read_by_workers(stream, self.workers)]

    def expected(self):
        """Return the rows that may come, and the least and the most of them that must."""
        allowed = set(range(self.shards * SHARD_ROWS))
        least = most = len(allowed)
        for at, step in enumerate(self.steps):
            if step == "filter":
                allowed = set(filter(_is_kept, allowed))
                least = most = len(allowed)
            elif step in CUTS:
                few, many = (CUTS[step] * times for times in self._times_applied(at))
                least, most = (few, many) if "take" in step else (least - many, most - few)
            elif step == "interleave":
                allowed |= {row + _twin_offset(at) for row in allowed}
                least, most = 2 * least, 2 * most
            elif step in MIXES:
                rows = CONCATENATIONS.get(step, ("generator", 1))[1] * SHARD_ROWS
                starts = {self._offset(at, half) for half in self.halves}
                added = {start + row for start in starts for row in range(rows)}
                allowed |= added
                least, most = least + len(added), most + len(added)
        return allowed, least, most

    def _times_applied(self, at):
        """Return in how many shares, at least and at most, the cut at `at` counts its `n`."""
        before, after = self.steps[:at], self.steps[at:]
        halves = 2 if "shard" in before else 1
        if "split" not in before:
            return halves, halves
        # A concatenation may or may not hand out its inputs shard by shard; and on one rank, older
        # releases forget the split of a mixed stream, which does no harm.
        is_mixed = not set(MIXES).isdisjoint(self.steps[self.steps.index("split") :])
        if not set(CONCATENATIONS).isdisjoint(after) or (is_mixed and self.ranks == 1):
            return halves, self.shards * 2 + 12
        shares = 0
        for half in self.halves:
            stream = self.build(half)
            by_shards = stream.num_shards < stream._ex_iterable.num_shards
            shares += min(max(self.workers, 1), stream.num_shards) * (
                self.ranks if by_shards else 1
            )
        return shares, shares

    def fault(self):
        """Say what is wrong with the rows delivered, or return an empty string."""
        try:
            shares = self.read()
            allowed, least, most = self.expected()
            history = self._effect_of_earlier_epochs()
        except Exception as error:  # noqa: BLE001 - a crash is one of the faults counted
            return f"raises {type(error).__name__}: {error}"
        difference = Difference(allowed, itertools.chain.from_iterable(shares))
        if difference.unknown:
            return f"delivers {sorted(difference.unknown)}"
        if difference.repeated and "interleave-all" not in self.steps:
            return f"delivers {len(difference.repeated)} rows more than once"
        if not least <= (count := len(allowed) - len(difference.lost)) <= most:
            return f"delivers {count} different rows, not {least} to {most}"
        return history or self._unfair_turns(shares)

    def _unfair_turns(self, shares):
        """Ranks that take turns at the rows get as many each, give or take one for each worker."""
        workers, stream = max(self.workers, 1), self.build()
        if stream.num_shards < stream._ex_iterable.num_shards:
            return ""
        rows = [sum(map(len, shares[k * workers : (k + 1) * workers])) for k in range(self.ranks)]
        return f"gives the ranks {rows} rows" if max(rows) - min(rows) > workers else ""

    def _effect_of_earlier_epochs(self):
        """Read every epoch from one object, as a main process or a persistent worker does."""
        if not self.epoch:
            return ""
        stream = self.build()
        with in_worker(0, self.workers):
            for epoch in range(self.epoch + 1):
                stream.set_epoch(epoch)
                rows = numbers(stream)
            return "" if rows == numbers(self.build()) else "depends on the epochs read before"


def _interleave(streams):
    return datasets.interleave_datasets(streams, stopping_strategy="all_exhausted")


def _twin_offset(at):
    return 10_000 * 2**at


def _may_follow(step, steps):
    """Keep to the pipelines whose count of rows the model can tell."""
    names = {each[:4] for each in steps}
    if step == "filter":
        return names.isdisjoint({"skip", "take", "filt"})
    if step in MIXES and {"numpy", "torch"} & set(steps) and names & {"map", "map-"}:
        return False  # Upstream cannot infer the features of such a stream, and says so.
    if step in CUTS:
        return step[:4] not in names and "take" not in names
    return step not in steps or step in PLAIN_STEPS


def _draw(rng):
    steps = []
    for _ in range(rng.randint(1, 4)):
        step = rng.choice([*STEPS, *CUTS, "shuffle", "shuffle", "interleave"])
        # Once an input has started over, only the set of rows is known.
        if _may_follow(step, steps) and ("interleave-all" not in steps or step in PLAIN_STEPS):
            steps.append(step)
    ranks = rng.randint(1, 3)
    # Which rank gets the rows that come a second time is anyone's choice.
    ranks = 1 if "interleave-all" in steps else ranks
    if ranks > 1 or rng.random() < 0.3:
        steps.insert(rng.randint(0, len(steps)), "split")
    kind, shards = rng.choice(["arrow", "generator"]), rng.choice([1, 2, 3, 4, 6])
    return Case(kind, shards, tuple(steps), ranks, rng.randint(0, 3), rng.choice([0, 0, 1, 2]))


def _can_be_halved(case):
    """`shard(2, 1)` of a stream with one shard raises, on every release."""
    if "shard" not in case.steps:
        return True
    before = replace(case, steps=case.steps[: case.steps.index("shard")], epoch=0)
    return before.build()._ex_iterable.num_shards > 1


@functools.cache
def cases(count, seed=0):
    """Return `count` seeded pipelines, less those that this release has too few shards for."""
    rng = random.Random(seed)
    return [case for case in (_draw(rng) for _ in range(count)) if _can_be_halved(case)]
