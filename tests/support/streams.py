"""Builds real `datasets` pipelines from short descriptions."""

import asyncio
import functools
import json
import random
import tempfile
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
from datasets.distributed import split_dataset_by_node
from packaging.version import Version

RELEASE = Version(datasets.__version__)
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
_files = tempfile.TemporaryDirectory(prefix="shimkit-streams-")


def _shards(rows, shards):
    """Shards of unequal length, whose column `g` groups the rows in threes."""
    edges = [0, *(rows * index // shards + index % 2 for index in range(1, shards)), rows]
    return [[{"i": i, "g": i // 3} for i in range(*edges[k : k + 2])] for k in range(shards)]


def _generate(shards):
    for shard in shards:
        yield from shard


def generator(rows, shards):
    parts = [tuple(shard) for shard in _shards(rows, shards)]
    return datasets.IterableDataset.from_generator(_generate, gen_kwargs={"shards": parts})


def table(rows, shards):
    return datasets.Dataset.from_list(_shards(rows, 1)[0]).to_iterable_dataset(num_shards=shards)


def _streamed(kind, rows, shards, write, **options):
    paths = [Path(_files.name, f"{rows}-{shards}-{index}.{kind}") for index in range(shards)]
    for path, shard in zip(paths, _shards(rows, shards), strict=True):
        write(path, shard)
    files = list(map(str, paths))
    return datasets.load_dataset(kind, data_files=files, split="train", streaming=True, **options)


def parquet(rows, shards):
    def write(path, shard):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(shard), path, row_group_size=5)

    return _streamed("parquet", rows, shards, write)


def json_lines(rows, shards):
    def write(path, shard):
        path.write_text("".join(json.dumps(row) + "\n" for row in shard))

    return _streamed("json", rows, shards, write, chunksize=100)


def mixed(rows, shards):
    """One generator shard and then tables, so that some shares are all Arrow and others are not."""
    everything = _shards(rows, 1)[0]
    head = datasets.IterableDataset.from_generator(
        _generate, gen_kwargs={"shards": [tuple(everything[:5])]}
    )
    tail = datasets.Dataset.from_list(everything[5:]).to_iterable_dataset(max(shards - 1, 1))
    return datasets.concatenate_datasets([head, tail])


SOURCES = {
    "generator": generator,
    "table": table,
    "parquet": parquet,
    "json": json_lines,
    "mixed": mixed,
}


@functools.cache
def _template(name, rows, shards):
    return SOURCES[name](rows, shards)


def source(name, rows, shards):
    """A new pipeline that shares no node with an earlier one, without loading the files again."""
    template = _template(name, rows, shards)
    return datasets.IterableDataset(template._ex_iterable, info=template.info)


def _unchanged(rows):
    return rows


async def _unchanged_later(rows):
    await asyncio.sleep(0)
    return rows


def _with_index(row, index):
    return {"n": index}


def _remembering():
    seen = []
    return lambda rows: seen.append(rows) or rows


def _with_noise(row, index):
    random.random()
    return {"n": random.Random(index).randrange(1000)}


def _twice(batch):
    if isinstance(batch, pyarrow.Table):
        return pyarrow.concat_tables([batch, batch])
    return {name: [*column, *column] for name, column in batch.items()}


def _keep(number):
    return int(number) % 4 != 1


def _keep_each(numbers):
    return [_keep(number) for number in numbers]


def _mix(stream, other, **options):
    return datasets.interleave_datasets([stream, other], **options)


STEPS = {
    "map": lambda s: s.map(_unchanged),
    "map-typed": lambda s: s.map(_unchanged, features=s.features),
    "map-indices": lambda s: s.map(_with_index, with_indices=True),
    "map-stateful": lambda s: s.map(_remembering()),
    "map-random": lambda s: s.map(_with_noise, with_indices=True),
    "map-batched": lambda s: s.map(_unchanged, batched=True, batch_size=4),
    "map-growing": lambda s: s.map(_twice, batched=True, batch_size=3),
    "map-dropping": lambda s: s.map(_unchanged, batched=True, batch_size=7, drop_last_batch=True),
    "map-async": lambda s: s.map(_unchanged_later),
    "map-async-batched": lambda s: s.map(_unchanged_later, batched=True, batch_size=4),
    "filter": lambda s: s.filter(_keep, input_columns="i"),
    "filter-batched": lambda s: s.filter(_keep_each, input_columns="i", batched=True, batch_size=4),
    "select": lambda s: s.select_columns(["i", "g"]),
    "arrow": lambda s: s.with_format("arrow"),
    "numpy": lambda s: s.with_format("numpy"),
    "torch": lambda s: s.with_format("torch"),
    "pandas": lambda s: s.with_format("pandas"),
    "python": lambda s: s.with_format(None),
    "skip": lambda s: s.skip(7),
    "take": lambda s: s.take(17),
    "batch": lambda s: s.batch(3),
    "repeat": lambda s: s.repeat(2),
    "shard": lambda s: s.shard(2, 1),
    "concatenate-columns": lambda s: datasets.concatenate_datasets(
        [s, source("table", 19, 2).rename_columns({"i": "j", "g": "h"})], axis=1
    ),
    "concatenate": lambda s: datasets.concatenate_datasets([s, source("table", 9, 2)]),
    "interleave": lambda s: _mix(s, source("table", 19, 2)),
    "interleave-all": lambda s: _mix(
        s, source("generator", 9, 2), stopping_strategy="all_exhausted"
    ),
    "interleave-random": lambda s: _mix(
        s, source("table", 19, 2), probabilities=[0.6, 0.4], seed=1
    ),
    "node-split-2": lambda s: split_dataset_by_node(s, 1, 2),
    "node-split-3": lambda s: split_dataset_by_node(s, 1, 3),
    "shuffle": lambda s: s.shuffle(seed=0, buffer_size=8),
    "shuffle-tiny": lambda s: s.shuffle(seed=1, buffer_size=2),
    "batch-by-column": lambda s: s.batch(by_column="g", batch_size=4),
}
