"""A save from a signal handler, or after Ctrl-C, comes at any point inside upstream's code.

Python runs a handler as a function starts or resumes, and after a call into C. A profile function
sees those same points, so it takes the handler's place here.
"""

import json
import random
import signal
import sys
from contextlib import contextmanager, suppress

import pytest

from shimkit._rigs.streams import numbers
from support.oracle import Pipeline, plain, through_a_file

PIPELINES = [
    Pipeline("generator", ("map",), shards=2, rows=12),
    Pipeline("parquet", shards=2, rows=14),
    Pipeline("parquet", ("map",), shards=2, rows=14),
    Pipeline("parquet", ("filter",), shards=2, rows=14),
    Pipeline("parquet", ("map-batched", "filter"), shards=2, rows=14),
    Pipeline("table", ("concatenate", "map"), shards=2, rows=12),
    Pipeline("parquet", ("map", "shuffle-tiny"), shards=1, rows=12),
    Pipeline("parquet", ("arrow",), "iter", shards=2),
]


@contextmanager
def at_each_point(handler):
    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_globals.get("__name__", "").startswith(
            ("datasets.iterable_dataset", "shimkit")
        ):
            handler()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def started(pipeline, cut):
    """Return a stream that will resume after `cut` items, its iterator, and those items."""
    stream, (taken, state) = pipeline.build(), pipeline.read(cut)
    if cut:
        stream.load_state_dict(state)
    return stream, pipeline.iterate(stream), taken


def assert_loses_nothing(pipeline, whole, delivered, state):
    """The item being made counts as used, as it does in an ordinary save just after it."""
    rest = numbers(pipeline.read(None, through_a_file(state))[0])
    assert len(rest) >= len(numbers(whole[delivered + 1 :])), (delivered, state)
    assert rest == numbers(whole)[len(numbers(whole)) - len(rest) :], (delivered, state)


@pytest.mark.parametrize(
    ("pipeline", "cut"), [(PIPELINES[2], 0), *((each, 2) for each in PIPELINES)], ids=str
)
def test_a_save_at_any_point_loads_and_loses_nothing(pipeline, cut):
    whole, saves = pipeline.reference(), {}
    stream, items, taken = started(pipeline, cut)

    def save():
        state = stream.state_dict()
        saves.setdefault(json.dumps(state), (len(taken), state))

    with at_each_point(save):
        taken.extend(map(plain, items))
    assert taken == whole
    assert len(saves) > len(whole) - cut
    for delivered, state in saves.values():
        assert_loses_nothing(pipeline, whole, delivered, state)


@pytest.mark.parametrize("pipeline", PIPELINES[2:5], ids=str)
def test_a_save_after_ctrl_c_loads_and_loses_nothing(pipeline):
    def read_until(point):
        stream, items, taken = started(pipeline, 2)
        points = []

        def interrupt():
            points.append(None)
            if len(points) == point:
                signal.default_int_handler(signal.SIGINT, None)

        with suppress(KeyboardInterrupt), at_each_point(interrupt):
            taken.extend(items)
        return len(points), len(taken), stream.state_dict()

    whole, (total, _, _) = pipeline.reference(), read_until(None)
    for point in random.Random(0).sample(range(1, total), 15):
        _, delivered, state = read_until(point)
        assert_loses_nothing(pipeline, whole, delivered, state)
