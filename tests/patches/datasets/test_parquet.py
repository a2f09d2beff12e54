"""A resume goes straight to its row group."""

import io
import itertools
import os
import pickle

import datasets
import fsspec
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from shimkit._streams import shuffle_replay
from support import streams
from support.oracle import plain
from support.patches import switched

EVEN, UNEVEN = [100] * 100, [70, 900, 0, 1, 1029, *[80] * 100]
ROWS = 10_000


class CountedFile(io.FileIO):
    bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        CountedFile.bytes_read += len(data)
        return data


class CountedFiles(fsspec.AbstractFileSystem):
    protocol, root_marker = "counted", "/"

    def info(self, path, **kwargs):
        return {
            "name": path,
            "size": os.path.getsize("/" + self._strip_protocol(path)),
            "type": "file",
        }

    def _open(self, path, *args, **kwargs):
        return CountedFile("/" + path.lstrip("/"))


fsspec.register_implementation("counted", CountedFiles, clobber=True)


def write(path, groups, first=0, width=0):
    noise = np.random.default_rng(0)
    schema = pyarrow.schema({"i": "int64", "noise": "binary", "other": "int64"})
    with pyarrow.parquet.ParquetWriter(path, schema, write_statistics=False) as writer:
        for size in groups:
            numbers, first = range(first, first + size), first + size
            columns = [numbers, [noise.bytes(width) for _ in numbers], numbers]
            writer.write_table(pyarrow.table(columns, schema=schema))
    return str(path)


def load(files, **options):
    return datasets.load_dataset("parquet", data_files=files, streaming=True, **options)["train"]


def numbers(rows, count=None):
    return [row["i"] for row in itertools.islice(rows, count)]


@pytest.mark.parametrize(
    ("groups", "options", "step"),
    [
        (EVEN, {}, None),
        (UNEVEN, {}, "map-batched"),
        (UNEVEN, {"columns": ["i", "noise"]}, None),
        (EVEN, {}, "shuffle"),
    ],
)
def test_a_resume_at_95_percent_reads_a_tenth_of_the_file(
    tmp_path, monkeypatch, groups, options, step
):
    monkeypatch.setattr(shuffle_replay, "LEAST_ROWS_PER_ANCHOR", 50)  # The file is short.
    path = write(tmp_path / "rows.parquet", groups, width=2000)

    def build():
        return streams.STEPS.get(step, lambda stream: stream)(load(f"counted://{path}", **options))

    first, resumed = build(), build()
    numbers(rows := iter(first), ROWS * 95 // 100 + 7)
    resumed.load_state_dict(first.state_dict())
    due, CountedFile.bytes_read = numbers(rows), 0
    assert numbers(resumed) == due
    assert 0.04 < CountedFile.bytes_read / (tmp_path / "rows.parquet").stat().st_size < 0.1


@pytest.mark.parametrize("options", [{}, {"batch_size": 3}, {"filters": [("other", ">", 4)]}])
@pytest.mark.parametrize("arrow", [False, True])
def test_each_position_gives_the_tables_and_states_that_it_did(tmp_path, options, arrow):
    files = [write(tmp_path / f"{n}.parquet", [4, 9, 0, 1, 5], first=19 * n) for n in range(2)]
    template = load(files, **options)

    def from_row(shard, row):
        source = pickle.loads(pickle.dumps(template._ex_iterable))
        source._init_state_dict().update(shard_idx=shard, shard_example_idx=row)
        items = source.iter_arrow() if arrow else source
        return [(plain(item), source.state_dict()) for _, item in items]

    positions = list(itertools.product(range(2), range(21)))
    with switched(off=["datasets-parquet-seek"]):
        expected = list(itertools.starmap(from_row, positions))
    assert list(itertools.starmap(from_row, positions)) == expected


@pytest.mark.skipif(streams.RELEASE.release < (4, 6), reason="this release has no reshard()")
def test_a_stream_that_is_sharded_by_row_group_resumes(tmp_path):
    path = write(tmp_path / "rows.parquet", [4, 9, 7])
    first, resumed = (load(path).reshard() for _ in range(2))
    numbers(first, 11)
    resumed.load_state_dict(first.state_dict())
    assert numbers(resumed) == list(range(11, 20))
