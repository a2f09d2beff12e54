"""Subclasses and habits that work without the patches give the same samples with them."""

import itertools
import pickle
from importlib.metadata import version

import datasets
import pytest
from packaging.version import Version

from shimkit._rigs.torchtitan_loader import Bytes, text_module
from support.patches import switched

RELEASE = Version(version("torchtitan"))
if Version("0.4") <= RELEASE:
    pytest.skip("this release has no text dataset class", allow_module_level=True)

MODULE = text_module()
TextDataset = getattr(MODULE, "HuggingFaceTextDataset", None) or MODULE.HuggingFaceDataset


def build(cls=TextDataset):
    """Return an endless dataset over a table, each pass of which leaves the buffer as it was."""
    rows = datasets.Dataset.from_dict({"text": ["abcdefg", "hijklmn"]})
    MODULE.DATASETS["table"] = MODULE.DatasetConfig("local", lambda _: rows, lambda r: r["text"])
    return cls("table", None, Bytes(), 8, 0, 1, True)


def take(samples, count):
    return [labels.tolist() for _, labels in itertools.islice(samples, count)]


def assert_same_with_and_without(function):
    with switched(off=["all"]):
        unpatched = function()
    assert unpatched
    assert function() == unpatched


def test_a_look_at_the_data_in_the_middle_of_training():
    def read():
        dataset = build()
        training = iter(dataset)
        return take(training, 1) + take(dataset, 1) + take(training, 20)

    assert_same_with_and_without(read)


def test_a_subclass_that_cannot_be_hashed():
    class Compared(TextDataset):
        __hash__ = None  # As in a dataclass.

    assert_same_with_and_without(lambda: take(build(Compared), 5))


def test_a_subclass_that_takes_rows_from_a_table_only_in_some_passes():
    class Thinned(TextDataset):
        passes = 0

        def _get_data_iter(self):
            self.passes += 1
            return (row for row in super()._get_data_iter() if self.passes % 4 == 0)

    assert_same_with_and_without(lambda: take(build(Thinned), 5))


@pytest.mark.parametrize("state", [{"epoch": 2}, b"opaque"], ids=["dict", "bytes"])
def test_a_source_that_is_not_from_datasets(state):
    class Source:
        def state_dict(self):
            return state

        def load_state_dict(self, given):
            self.loaded = given

    def resume():
        dataset = build()
        dataset._data = Source()
        dataset.load_state_dict(pickle.loads(pickle.dumps(dataset.state_dict())))
        return dataset._data.loaded

    if Version("0.3") <= RELEASE:
        pytest.skip("torchtitan itself sets the epoch")
    assert_same_with_and_without(resume)
