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
def _exact():
    shimkit.enable("datasets-exact-shuffle")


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
    monkeypatch.setattr(shuffle_replay, "NEAR_IF_MERGING", 0)
    whole = numbers(Counted("table", arrow, rows=400).stream)
    resumed = Counted("table", arrow, rows=400)
    resumed.stream.load_state_dict(saved(Counted("table", arrow, rows=400), 300))
    with caplog.at_level(logging.WARNING, "shimkit"):
        assert numbers(resumed.stream) == whole[300:]
    assert "replaying further back" in caplog.text


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ({"seed": None}, {"seed": None}, "needs a fixed seed"),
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
