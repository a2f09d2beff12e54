"""A shuffle's replay calls few functions, and all that a stateful or a random one needs."""

import io
import itertools
import os
import random
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pytest

from shimkit._streams import shuffle_replay
from support import streams
from support.oracle import plain
from support.patches import switched

BUFFER, ROWS = 100, 1300


@pytest.fixture(autouse=True)
def _anchors_in_short_streams(monkeypatch):
    monkeypatch.setattr(shuffle_replay, "LEAST_ROWS_PER_ANCHOR", 1)


@pytest.fixture
def tally(tmp_path):
    """Count in a file, as a function that counts in memory is one with state."""
    descriptor = os.open(tmp_path / "tally", os.O_CREAT | os.O_WRONLY)
    yield (lambda rows=1: os.write(descriptor, b"." * rows)), lambda: os.fstat(descriptor).st_size
    os.close(descriptor)


def read(rows, count=None):
    return [plain(row) for row in itertools.islice(rows, count)]


def stop_and_rebuild(build, cut):
    """Return the rows that are due, and a stream that has loaded the state."""
    random.seed(0)
    read(rows := iter(first := build()), cut)
    state, due = first.state_dict(), read(rows)
    (resumed := build()).load_state_dict(state)
    random.seed(0)
    return due, resumed


def shuffled(source, add_steps, shards=2):
    return lambda: add_steps(streams.source(source, ROWS, shards)).shuffle(0, buffer_size=BUFFER)


def typed(stream, function):
    return stream.map(function, features=datasets.Features(i=datasets.Value("float32")))


ROW_BY_ROW = {
    "map": lambda s, f: s.map(f),
    "columns": lambda s, f: s.map(
        lambda i, n, k: f({"n": i * n + k}),
        input_columns="i",
        with_indices=True,
        fn_kwargs={"k": 2},
        remove_columns="g",
    ),
    "chain": lambda s, f: s.map(f).rename_column("i", "j").select_columns("j").map(dict),
    "typed": lambda s, f: typed(s.select_columns("i"), f),
    "numpy": lambda s, f: s.with_format("numpy").map(f).map(dict),
    "filtered": lambda s, f: streams.STEPS["filter"](s).map(f),
    "mixed": lambda s, f: datasets.interleave_datasets(
        [typed(s.select_columns("i").shard(2, half), f) for half in (0, 1)]
    ),
}


@pytest.mark.parametrize(
    ("source", "name"),
    [("generator", "map"), ("table", "columns"), *(("parquet", each) for each in ROW_BY_ROW)],
)
def test_a_row_by_row_map_is_run_on_little_more_than_a_buffer(tally, source, name):
    count, calls = tally
    build = shuffled(source, lambda s: ROW_BY_ROW[name](s, lambda row: count() and row))
    due, resumed = stop_and_rebuild(build, 1000)
    before = calls()
    first = read(rows := iter(resumed), 1)
    assert calls() - before <= 1.3 * BUFFER
    # A second resume, from the anchors that the first has set.
    first += read(rows, 60)
    (again := build()).load_state_dict(resumed.state_dict())
    assert first + read(again) == due


@pytest.mark.parametrize("cut", [811, 1077])
@pytest.mark.parametrize("arrow", [False, True])
def test_a_replay_goes_back_only_to_the_oldest_row_in_the_buffer(caplog, cut, arrow):
    caplog.set_level("INFO", "shimkit")
    seen = []

    def note(row):
        seen.append(plain(row["i"] if not arrow else row.to_pylist()[0]["i"]))
        return row

    def add_steps(stream):
        return stream.with_format("arrow" if arrow else None).map(note)

    due, resumed = stop_and_rebuild(shuffled("table", add_steps, shards=1), cut)
    seen.clear()
    assert read(resumed) == due
    oldest = min(int(*row["i"]) if arrow else row["i"] for row in due)
    assert oldest - 3 * BUFFER < min(seen) <= oldest
    assert "further back" not in caplog.text


def test_a_save_while_a_small_buffer_drains(monkeypatch):
    """The input ends just after an anchor, and long before the next."""
    monkeypatch.setattr(shuffle_replay, "LEAST_ROWS_PER_ANCHOR", 1000)
    build = lambda: streams.source("generator", 1005, 1).shuffle(0, buffer_size=10)  # noqa: E731
    due, resumed = stop_and_rebuild(build, 1001)
    assert read(resumed) == due


def counter():
    numbers = itertools.count()
    return lambda row: {"n": next(numbers)}


def row_before(every=1):
    last = {"i": -1}

    def function(row):
        before = last["i"]
        if row["i"] % every == 0:
            last["i"] = row["i"]
        return {"n": before}

    return function


def own_generator():
    generator = random.Random(0)
    return lambda row: {"n": generator.random()}


FUNCTIONS = {
    "counter": counter,
    "row before": row_before,
    "last heading": lambda: row_before(every=25),
    "own generator": own_generator,
    "global generator": lambda: lambda row: {"n": random.random()},
    "seeded by the row": lambda: lambda row: {"n": random.Random(row["i"]).random()},
}
DEPEND_ON_ALL_ROWS = ("counter", "own generator", "global generator")


@pytest.mark.parametrize("cut", [60, 1100])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_stateful_and_random_functions(name, cut):
    """The rows are always right, and so are the values wherever the replayed rows settle them."""
    build = shuffled("generator", lambda s: s.map(FUNCTIONS[name]()), shards=1)
    due, resumed = stop_and_rebuild(build, cut)
    rest = read(resumed)
    assert [row["i"] for row in rest] == [row["i"] for row in due]
    if name in DEPEND_ON_ALL_ROWS and cut > 60:
        assert len({row["n"] for row in rest}) == len(rest)
    elif name != "last heading" or cut > 60:
        assert rest == due


def test_a_map_is_not_run_on_rows_that_a_failed_replay_has_read(tally):
    count, calls = tally

    def build(seen):
        rows = streams.source("generator", 900, 1)
        rows = rows.filter(lambda row: row["i"] not in seen and not seen.add(row["i"]))
        return rows.map(lambda row: count() and row).shuffle(0, buffer_size=BUFFER)

    def calls_after_a_resume():
        read(first := build(seen := set()), 600)
        (resumed := build(set(seen))).load_state_dict(first.state_dict())
        before = calls()
        return len(read(resumed)), calls() - before

    with switched(off=["all"]):
        upstreams = calls_after_a_resume()
    with pytest.warns(match="its input is not what it was"):
        assert calls_after_a_resume() == upstreams


def one_dict(path):
    row = {}
    for row["x"] in range(400):
        yield row


def one_array(path):
    array = np.zeros(1, int)
    for array[0] in range(400):
        yield {"x": array}


def one_file(path):
    for number in range(400):
        path.write_text(str(number))
        yield {"x": str(path)}


def open_files(path):
    for number in range(400):
        with io.StringIO(str(number)) as file:
            yield {"x": file}


@pytest.mark.parametrize(
    ("generate", "number_in"),
    [
        (one_dict, int),
        (one_array, lambda array: int(array[0])),
        (one_file, lambda name: int(Path(name).read_text())),
        (open_files, lambda file: int(file.read())),
    ],
)
def test_an_input_that_does_not_keep_is_mapped_at_once(tmp_path, generate, number_in):
    def build():
        rows = datasets.IterableDataset.from_generator(lambda: generate(tmp_path / "row"))
        return rows.map(lambda row: {"x": number_in(row["x"])}).shuffle(0, buffer_size=20)

    due, resumed = stop_and_rebuild(build, 300)
    assert read(resumed) == due


def test_a_memory_map_that_a_function_holds_is_not_read(tmp_path):
    tokens = np.memmap(tmp_path / "tokens", np.uint8, "w+", shape=200_000_000)
    build = shuffled("generator", lambda s: s.map(lambda row: {"n": tokens[row["i"]]}))
    due, resumed = stop_and_rebuild(build, 1250)
    tracemalloc.start()
    rest, (_, peak) = read(resumed), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rest == due
    assert peak < len(tokens) / 10
