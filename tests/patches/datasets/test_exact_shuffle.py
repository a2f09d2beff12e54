import functools
import itertools
import json
import logging
import pickle
import threading

import datasets
import numpy as np
import pytest

import shimkit
from shimkit._streams import shuffle_replay
from support import streams
from support.oracle import Pipeline
from support.patches import switched

BUFFER, ROWS = 20, 2400


@pytest.fixture(autouse=True)
def _an_anchor_for_each_buffer(monkeypatch):
    """So that short streams have anchors."""
    monkeypatch.setattr(shuffle_replay, "LEAST_ROWS_PER_ANCHOR", 1)


def numbers(stream, count=None):
    return [int(row["i"]) for row in itertools.islice(stream, count)]


class Counted:
    """A shuffled stream that counts the rows that reach its shuffle."""

    def __init__(self, source, arrow=False, rows=ROWS, **options):
        self.read = 0
        stream = streams.source(source, rows, 10).with_format("arrow" if arrow else None)
        options = {"seed": 0, "buffer_size": BUFFER} | options
        self.stream = stream.map(self._count).with_format(None).shuffle(**options)

    def _count(self, row):
        self.read += 1
        return row


def saved(counted, cut):
    numbers(counted.stream, cut)
    return counted.stream.state_dict()


@pytest.mark.parametrize(("source", "arrow"), [("generator", False), ("table", True)])
def test_a_resume_rereads_at_most_twenty_buffers_from_two_anchors(source, arrow):
    # From 5.0 on, threads may have fetched four rows ahead in each of ten shards, at any buffer
    # size. They have to fit in the bound whatever their timing.
    size = 40
    with switched(off=["all"]):
        whole = numbers(Counted(source, arrow, buffer_size=size).stream)
    position, state = 0, None
    # Across upstream's batches of 1,000 random numbers, and into the final draining of the buffer.
    for cut in (799, 221, 1, 1372):
        counted = Counted(source, arrow, buffer_size=size)
        if state:
            counted.stream.load_state_dict(state)
        rows = iter(counted.stream)
        assert numbers(rows, 1) == whole[position : position + 1]
        assert counted.read <= 20 * size
        assert numbers(rows, cut - 1) == whole[position + 1 : position + cut]
        position, state = position + cut, counted.stream.state_dict()
        marks = [entry["mark"] for entry in json.loads(state["shimkit"]["marks"])]
        assert max(len(mark.get("anchors", ())) for mark in marks) == 2
    counted.stream.load_state_dict(state)
    assert numbers(counted.stream) == whole[position:]


def test_the_state_does_not_grow_with_the_buffer():
    small, large = (saved(Counted("generator", buffer_size=size), 2000) for size in (10, 100))
    assert len(json.dumps(large)) < 1.2 * len(json.dumps(small))


@pytest.mark.parametrize("arrow", [False, True])
def test_a_row_older_than_the_near_anchor_is_found_from_the_far_one(monkeypatch, caplog, arrow):
    monkeypatch.setattr(shuffle_replay, "NEAR", 0)
    whole = numbers(Counted("table", arrow, rows=400).stream)
    resumed = Counted("table", arrow, rows=400)
    resumed.stream.load_state_dict(saved(Counted("table", arrow, rows=400), 300))
    with caplog.at_level(logging.INFO, "shimkit"):
        assert numbers(resumed.stream) == whole[300:]
    assert "replaying further back" in caplog.text


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ({}, {"seed": 1}, "seed changed"),
        ({}, {"buffer_size": 30}, "buffer_size changed"),
        ({}, {"rows": 60}, "input is not what it was"),
    ],
)
def test_a_shuffle_that_cannot_be_reproduced_warns_and_does_as_upstream(before, after, reason):
    def build(options):
        return streams.source("generator", options.pop("rows", 200), 1).shuffle(
            **{"seed": 0, "buffer_size": BUFFER} | options
        )

    first, resumed, upstream = build(before), build(dict(after)), build(dict(after))
    numbers(first, 100)
    resumed.load_state_dict(first.state_dict())
    with pytest.warns(shimkit.ShimkitWarning, match=reason):
        rest = numbers(resumed)
    state = first.state_dict()
    with switched(off=["datasets-exact-shuffle"]):
        upstream.load_state_dict(state)
        assert sorted(rest) == sorted(numbers(upstream))


def with_duplicates(kind, shards, repeats=0):
    """600 rows, of which every `repeats`-th is, from row 400 on, the one from 400 rows before."""
    stream = streams.source(kind, 600, shards).select_columns("i")
    is_repeated = lambda i: repeats and i >= 400 and i % repeats == 0  # noqa: E731
    return stream.map(lambda row: {"i": row["i"] - 400 * is_repeated(row["i"])})


def deduplicated(stream, seen, how):
    def is_new(number):
        return number not in seen and not seen.add(number)

    async def is_new_later(number):
        return is_new(number)

    def new_rows(table):
        return table.filter([is_new(number) for number in table["i"].to_pylist()])

    if how == "tables":
        return stream.with_format("arrow").map(new_rows, batched=True, batch_size=7).with_format()
    if how == "batches":
        return stream.map(
            lambda batch: {"i": list(filter(is_new, batch["i"]))}, batched=True, batch_size=7
        )
    kept = stream.filter(is_new_later if how == "async" else is_new, input_columns="i")
    steps = {"under-a-map": ["map-batched"], "under-a-shuffle": ["shuffle-tiny"]}.get(how, [])
    return functools.reduce(lambda below, step: streams.STEPS[step](below), steps, kept)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize(
    "how", ["filter", "batches", "tables", "async", "under-a-map", "under-a-shuffle"]
)
def test_a_filter_that_remembers_its_rows_loses_no_more_than_upstream(how, shards):
    def resumed_rows():
        def build(seen):
            rows = deduplicated(with_duplicates("generator", shards), seen, how)
            return rows.shuffle(seed=0, buffer_size=10)

        first = build(seen := set())
        before = numbers(first, 300)
        resumed = build(set(seen))
        resumed.load_state_dict(first.state_dict())
        return before + numbers(resumed)

    with switched(off=["all"]):
        upstreams = resumed_rows()
    with pytest.warns(shimkit.ShimkitWarning, match="datasets-exact-shuffle: its input is not"):
        assert sorted(resumed_rows()) == sorted(upstreams)


def test_a_replay_that_ends_short_of_the_position_is_noticed():
    """The filter has forgotten the first rows, and lets their duplicates through."""

    def build():
        rows = deduplicated(with_duplicates("generator", 1, repeats=9), set(), "filter")
        return rows.shuffle(seed=0, buffer_size=10)

    first, resumed, upstream = build(), build(), build()
    numbers(first, 500)
    resumed.load_state_dict(state := first.state_dict())
    with pytest.warns(shimkit.ShimkitWarning, match="its input is not"):
        rest = numbers(resumed)
    with switched(off=["datasets-exact-shuffle"]):
        upstream.load_state_dict(state)
        assert rest == numbers(upstream)


@pytest.mark.skipif(streams.RELEASE.major < 5, reason="this release has no by_column")
def test_groups_over_a_filter_that_remembers_its_rows_lose_no_more_than_upstream():
    def build(seen):
        rows = deduplicated(streams.source("generator", 200, 1), seen, "filter")
        return rows.map(lambda row: {"g": row["i"] // 30}).batch(by_column="g", batch_size=4)

    def resumed_rows():
        first = build(seen := set())
        list(itertools.islice(first, 3))
        resumed = build(set(seen))
        resumed.load_state_dict(first.state_dict())
        return {i for group in resumed for i in group["i"]}

    with switched(off=["all"]):
        upstreams = resumed_rows()
    with pytest.warns(shimkit.ShimkitWarning, match="datasets-column-batch-resume: its input"):
        assert resumed_rows() >= upstreams


@pytest.mark.parametrize("source", ["generator", "table"])
@pytest.mark.parametrize("size", [1, 3])
def test_a_small_buffer_resumes_from_anchors_that_lie_far_apart(monkeypatch, source, size):
    monkeypatch.setattr(shuffle_replay, "LEAST_ROWS_PER_ANCHOR", 100)
    first, resumed = (Counted(source, rows=500, buffer_size=size) for _ in range(2))
    rows = iter(first.stream)
    numbers(rows, 450)
    resumed.stream.load_state_dict(first.stream.state_dict())
    assert numbers(resumed.stream) == numbers(rows)
    assert resumed.read < 250


def test_after_an_inexact_resume_the_next_is_exact():
    pipeline = Pipeline("generator", ("shuffle",), rows=61)
    with switched(off=["datasets-exact-shuffle"]):
        _, old = pipeline.read(10)
        rest, _ = pipeline.read(None, old)
    with pytest.warns(shimkit.ShimkitWarning, match="saved without this patch"):
        taken, state = pipeline.read(7, old)
    assert taken + pipeline.read(None, state)[0] == rest


def test_a_mark_does_not_outlive_a_run_without_its_patch():
    pipeline = Pipeline("table", ("shuffle", "filter"), rows=61)
    _, exact = pipeline.read(5)
    with switched(off=["datasets-exact-shuffle"]):
        _, later = pipeline.read(5, exact)
    assert "exact-shuffle" not in json.dumps(later)


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.Philox, np.random.SFC64])
def test_any_bit_generator(bits):
    def build():
        generator = np.random.Generator(bits(3))
        return streams.source("generator", 200, 1).shuffle(generator=generator, buffer_size=4)

    first, resumed = build(), build()
    before = numbers(first, 150)
    resumed.load_state_dict(first.state_dict())
    assert before + numbers(resumed) == numbers(build())


def test_an_exact_resume_silences_upstreams_warning(monkeypatch):
    logged = []
    monkeypatch.setattr(datasets.iterable_dataset.logger, "warning", logged.append)
    pipeline = Pipeline("generator", ("shuffle",))
    pipeline.read(None, pipeline.read(5)[1])
    assert logged == []


def test_a_stream_pickles_in_mid_pass_and_a_dropped_pass_leaves_no_threads():
    stream = streams.source("generator", 61, 4).shuffle(seed=0, buffer_size=4)
    threads = set(threading.enumerate())
    rows = iter(stream)
    next(rows)
    del rows
    assert set(threading.enumerate()) <= threads
    assert pickle.loads(pickle.dumps(stream)).state_dict() == stream.state_dict()


def test_a_small_buffer_goes_back_to_the_newest_anchor_that_will_do(monkeypatch):
    monkeypatch.setattr(shuffle_replay, "LEAST_ROWS_PER_ANCHOR", 1000)
    first, resumed = (Counted("generator", buffer_size=8) for _ in range(2))
    numbers(rows := iter(first.stream), 1200)
    resumed.stream.load_state_dict(first.stream.state_dict())
    assert numbers(resumed.stream, 1) == numbers(rows, 1)
    assert resumed.read < 300


def lines_of(paths):
    for path in paths:
        yield from map(json.loads, path.read_text().splitlines())


def test_a_job_that_deletes_its_finished_shards_goes_on_as_upstream(tmp_path):
    paths = [tmp_path / f"{shard}.jsonl" for shard in range(2)]
    for shard, path in enumerate(paths):
        path.write_text("\n".join(json.dumps({"i": 50 * shard + row}) for row in range(50)))

    def build():
        rows = datasets.IterableDataset.from_generator(lines_of, gen_kwargs={"paths": paths})
        return rows.skip(0).shuffle(seed=0, buffer_size=BUFFER)  # The skip fixes the shards' order.

    first, resumed, upstream = build(), build(), build()
    numbers(first, 60)
    paths[0].unlink()
    resumed.load_state_dict(state := first.state_dict())
    with pytest.warns(shimkit.ShimkitWarning, match="exact-shuffle: .*FileNotFoundError"):
        rest = numbers(resumed)
    with switched(off=["datasets-exact-shuffle"]):
        upstream.load_state_dict(state)
        assert rest == numbers(upstream) != []


def test_a_function_that_refuses_a_row_twice_goes_on_as_upstream():
    def resumed_rows():
        def build(due):
            rows = streams.source("generator", 200, 1).map(lambda row: {"i": due.pop(row["i"])})
            return rows.shuffle(seed=0, buffer_size=BUFFER)

        numbers(first := build({i: i for i in range(200)}), 100)
        (resumed := build({i: i for i in range(100, 200)})).load_state_dict(first.state_dict())
        return numbers(resumed)

    with switched(off=["all"]):
        upstreams = resumed_rows()
    with pytest.warns(shimkit.ShimkitWarning, match="exact-shuffle: .*KeyError"):
        assert resumed_rows() == upstreams
