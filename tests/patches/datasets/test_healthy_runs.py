import copy
import pickle
import sys

import datasets
import pytest
from datasets.fingerprint import Hasher

from support import streams
from support.oracle import Pipeline
from support.patches import switched


def calls_into_shimkit(pipeline):
    stream, calls = pipeline.build(), []

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("shimkit"):
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        list(stream)
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("steps", [(), ("arrow",), ("map",)], ids=str)
@pytest.mark.parametrize("source", ["generator", "table"])
def test_the_defaults_add_no_python_call_per_row(source, steps):
    few, many = (calls_into_shimkit(Pipeline(source, steps, rows=rows)) for rows in (24, 200))
    assert few == many > 0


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
