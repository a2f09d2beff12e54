"""Odd programs that are right without shimkit, and that a row patch once broke."""

import copy

import pytest
from datasets import IterableDataset, IterableDatasetDict, concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node
from datasets.iterable_dataset import _BaseExamplesIterable

from shimkit import ShimkitWarning
from shimkit._streams.readers import streams_in
from support.patches import switched
from support.row_oracle import new_warnings, numbers, read_by_workers, source
from support.streams import RELEASE

drops_the_split = pytest.mark.skipif(RELEASE.release >= (5, 2), reason="upstream keeps the split")
MIXES = pytest.mark.parametrize("mix", [concatenate_datasets, interleave_datasets])


def split(stream, rank):
    return split_dataset_by_node(stream, rank, 2)


def concatenated_splits(rank, first=0):
    return concatenate_datasets([split(source("generator", 2, first + k), rank) for k in (0, 50)])


def assert_as_unpatched(read):
    """Return the warnings."""
    with switched(off=["all"]):
        expected = read()
    with new_warnings() as warned:
        assert read() == expected
    assert expected
    return warned


@drops_the_split
@MIXES
def test_a_kept_split_gives_way_in_a_mix_with_an_unsplit_stream(mix):
    def read(rank):
        mixed = mix([concatenated_splits(rank).take(8), source("generator", 4, 100)])
        return numbers(split(mixed, rank))

    (warning,) = assert_as_unpatched(lambda: [read(0), read(1)])
    assert "not all split by node in the same way" in warning


@drops_the_split
@MIXES
@pytest.mark.parametrize("cut", ["skip", "take"])
def test_a_mix_of_mixes_that_is_split_again_counts_as_it_did(mix, cut):
    def read(rank):
        parts = [getattr(concatenated_splits(rank, first), cut)(8) for first in (0, 100)]
        return numbers(split(mix(parts), rank))

    assert assert_as_unpatched(lambda: [read(0), read(1)]) == []


@pytest.mark.skipif(RELEASE.major >= 4, reason="upstream can split a repeated stream")
def test_a_kept_split_does_not_make_repeat_raise():
    with pytest.warns(ShimkitWarning, match="every rank reads every row"):
        assert len(numbers(concatenated_splits(0).repeat(2))) == 2 * 48


@pytest.mark.skipif(RELEASE.release >= (5, 0, 1), reason="upstream itself refuses it")
def test_a_map_may_drop_a_whole_batch():
    def odd_only(batch):
        return {"i": [number for number in batch["i"] if number % 2]}

    labelled = source("generator", 1).map(lambda row: {"label": -row["i"]})
    kept = labelled.map(odd_only, batched=True, batch_size=1)
    assert list(kept) == [{"i": number, "label": -number} for number in range(1, 12, 2)]


def test_ranks_take_turns_at_rows_whose_types_are_cast_later():
    numeric = source("arrow", 1, rows=3)
    text = numeric.map(lambda row: {"i": str(row["i"] + 3)}).cast(numeric.features)
    mixed = concatenate_datasets([numeric, text, source("arrow", 1, 6, rows=3)])
    assert [numbers(split(mixed, rank)) for rank in (0, 1)] == [[0, 2, 4, 6, 8], [1, 3, 5, 7]]


class Listed(_BaseExamplesIterable):
    """A user's own source, whose input is no step. It does not say how many shards it has."""

    sleep_on_threads_shutdown = False

    def __init__(self, rows):
        super().__init__()
        self.ex_iterable = rows

    def _init_state_dict(self):
        self._state_dict = {"next": 0}
        return self._state_dict

    def __iter__(self):
        return ((number, {"i": number}) for number in self.ex_iterable)

    def shuffle_data_sources(self, generator):
        return copy.copy(self)

    def shard_data_sources(self, *args, **kwargs):
        return copy.copy(self)


class OneShard(Listed):
    num_shards = 1


@pytest.mark.skipif(RELEASE.major >= 5, reason="upstream asks for the number of shards")
def test_a_users_own_source_can_be_shuffled_without_a_seed():
    assert sorted(numbers(IterableDataset(Listed([1, 2, 3])).shuffle())) == [1, 2, 3]


def test_a_users_own_source_can_be_formatted_in_a_worker():
    stream = IterableDataset(OneShard([1, 2, 3])).with_format("numpy")
    assert read_by_workers(stream, 1) == [[1, 2, 3]]


class Shell(IterableDataset):
    def __init__(self, held):
        self.held = held


def test_a_stream_is_found_in_a_shell_and_in_a_dataset_dict():
    """Or accelerate would split it a second time, unnoticed."""
    stream = source("arrow", 2)
    assert streams_in(Shell(stream)) == [stream]
    assert streams_in(Shell(IterableDatasetDict(train=stream))) == [stream]
