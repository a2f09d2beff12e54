"""Two real Gloo ranks prepare a loader over a `datasets` stream."""

import pytest
from accelerate import Accelerator, DataLoaderConfiguration
from datasets import concatenate_datasets
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset

from shimkit._rigs.ranks import results_of, run_ranks
from support.patches import assert_three_ways
from support.row_oracle import new_warnings, numbers, source
from support.streams import RELEASE

ROWS = list(range(48))


class Wrapped(IterableDataset):
    def __init__(self, stream):
        self.streams = [stream]

    def __iter__(self):
        return iter(self.streams[0])


def split(stream, rank):
    return split_dataset_by_node(stream, rank, 2)


def mix_of_splits(rank):
    return concatenate_datasets([split(source("arrow", 2, first), rank) for first in (0, 24)])


SPLIT_TWICE = [
    lambda rank: split(source("arrow", 4), rank),
    lambda rank: split(source("generator", 8, rows=6), rank).map(),
    lambda rank: Wrapped(split(source("arrow", 1, rows=48), rank)),
]
SOUND = [
    lambda rank: source("arrow", 4),
    lambda rank: split_dataset_by_node(source("arrow", 4), 0, 1),
    # This job's third of a stream that three jobs share.
    lambda rank: split_dataset_by_node(source("arrow", 3, rows=48), 0, 3),
]


def prepare_each(builds, dispatch):
    """Return, for each stream, the rows that the ranks read together and each rank's warnings."""

    def read(rank):
        config = DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator, results = Accelerator(cpu=True, dataloader_config=config), []
        for build in builds:
            with new_warnings() as warned:
                rows = numbers(accelerator.prepare(DataLoader(build(rank), batch_size=2)))
            results.append((rows, warned))
        return results

    ranks = zip(*results_of(run_ranks(read)), strict=True)
    return [(sorted(one[0] + other[0]), [one[1], other[1]]) for one, other in ranks]


def test_three_ways():
    assert_three_ways("accelerate-split-twice", affected=True)


@pytest.mark.parametrize("dispatch", [None, False])
def test_each_rank_is_told_once_how_many_rows_are_lost(dispatch):
    for rows, warnings in prepare_each(SPLIT_TWICE, dispatch):
        assert len(rows) == len(ROWS) / 2
        assert [["50% of its rows" in each for each in warned] for warned in warnings] == [
            [True]
        ] * 2


@pytest.mark.parametrize("dispatch", [None, False])
def test_a_stream_that_is_split_once_is_not_reported(dispatch):
    assert prepare_each(SOUND, dispatch) == [(ROWS, [[], []])] * len(SOUND)


@pytest.mark.parametrize("dispatch", [None, False])
def test_a_split_that_only_shimkit_kept_gives_way_to_accelerates(dispatch):
    """Up to datasets 5.1.0, which drops the split of a concatenation, this program is right."""
    if RELEASE.release >= (5, 2):
        pytest.skip("this release keeps the split itself")
    builds = [mix_of_splits, lambda rank: Wrapped(mix_of_splits(rank).map())]
    assert prepare_each(builds, dispatch) == [(ROWS, [[], []])] * 2
