import copy
import gc
import itertools
import pickle
import sys

import datasets
import pyarrow
import pytest
from datasets.fingerprint import Hasher
from datasets.iterable_dataset import ArrowExamplesIterable

from support import streams
from support.oracle import Pipeline
from support.patches import switched


def calls_into_shimkit(stream):
    calls = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("shimkit"):
            calls.append(frame.f_code.co_name)

    gc.disable()  # Or it may close the generators of earlier tests, which counts as calls.
    sys.setprofile(note)
    try:
        list(stream)
    finally:
        sys.setprofile(None)
        gc.enable()
    return len(calls)


@pytest.mark.parametrize("steps", [(), ("arrow",), ("map",)], ids=str)
@pytest.mark.parametrize("source", ["generator", "table"])
def test_the_defaults_add_no_python_call_per_row(source, steps):
    # The first pass may import modules, and each import asks shimkit's finder.
    _, few, many = (
        calls_into_shimkit(Pipeline(source, steps, rows=rows).build()) for rows in (24, 24, 200)
    )
    assert few == many > 0


def sharded_concatenation(step, shards):
    tables = [pyarrow.table({"i": range(20 * k, 20 * k + 20)}) for k in range(shards)]
    source = ArrowExamplesIterable(lambda tables: enumerate(tables), {"tables": tables})
    table = datasets.IterableDataset(source)
    # Sharding gives each shard a step and a state of its own.
    stream = datasets.concatenate_datasets([table, table]).shard(2, 0)
    return stream.map(dict) if step == "map" else stream.filter(bool).map(dict)


@pytest.mark.parametrize("step", ["map", "filter"])
def test_the_work_for_a_shard_does_not_grow_with_their_number(step):
    few, many = (calls_into_shimkit(sharded_concatenation(step, shards)) for shards in (15, 60))
    assert many <= 4.4 * few


@pytest.mark.parametrize("step", ["map", "filter"])
def test_a_long_sharded_concatenation_resumes_exactly(step):
    state, rows = None, []
    for cut in (270, 333, 5, None):
        stream = sharded_concatenation(step, 20).repeat(2)
        if state:
            stream.load_state_dict(state)
        rows += itertools.islice(stream, cut)
        state = stream.state_dict()
    assert rows == list(sharded_concatenation(step, 20).repeat(2))


def test_patched_methods_pickle_copy_and_fingerprint_as_before():
    stream = streams.source("table", 24, 1)
    method = datasets.IterableDataset.__iter__
    with switched(off=["all"]):
        assert datasets.IterableDataset.__iter__ is method.__wrapped__
        fingerprint = Hasher.hash(datasets.IterableDataset.__iter__)
    method = datasets.IterableDataset.__iter__
    assert Hasher.hash(method) == fingerprint
    assert pickle.loads(pickle.dumps(method)) is method
    assert list(copy.deepcopy(stream.__iter__)()) == list(stream)
    assert list(datasets.Dataset.from_generator(stream.__iter__)) == list(stream)


def test_a_batched_map_still_reads_tables_of_different_columns():
    """Rebatching under the map, as upstream's own fix does, would reject these."""
    parts = [{"a": [1, 2, 3]}, {"b": [4, 5, 6]}]
    parts = [datasets.Dataset.from_dict(part).to_iterable_dataset() for part in parts]

    def read():
        stream = datasets.concatenate_datasets(parts).map(dict, batched=True, batch_size=2)
        try:
            return list(stream)
        except ValueError as error:
            return str(error)

    with switched(off=["all"]):
        expected = read()
    assert read() == expected
