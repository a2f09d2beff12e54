"""Two real Gloo ranks prepare a loader over a `datasets` stream."""

import pytest
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from datasets import concatenate_datasets
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset

from shimkit._rigs.ranks import results_of, run_ranks
from support.patches import assert_three_ways, switched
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
    # Between two jobs and then between this job's ranks, and the other way round.
    lambda rank: split(split(source("arrow", 2, rows=48), 0), rank),
    lambda rank: split(split(source("arrow", 2, rows=48), rank), 0),
]
SOUND = [
    lambda rank: source("arrow", 4),
    lambda rank: split_dataset_by_node(source("arrow", 4), 0, 1),
    # This job's third of a stream that three jobs share.
    lambda rank: split_dataset_by_node(source("arrow", 3, rows=48), 0, 3),
    # On rank 0, this looks like a split between the ranks.
    lambda rank: split(source("arrow", 2, rows=48), 0),
]


def prepare_each(builds, dispatch):
    """Return, for each stream, the rows that the ranks read together, and how many each has."""

    def read(rank):
        config = DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        loaders = (accelerator.prepare(DataLoader(build(rank), batch_size=2)) for build in builds)
        return list(map(numbers, loaders))

    ranks = zip(*results_of(run_ranks(read)), strict=True)
    return [(sorted(one + other), [len(one), len(other)]) for one, other in ranks]


def test_three_ways():
    assert_three_ways("accelerate-split-twice", affected=True)


@pytest.mark.parametrize("dispatch", [None, False])
def test_each_row_comes_once_and_the_ranks_are_even(dispatch):
    builds = [*SPLIT_TWICE, *SOUND]
    assert prepare_each(builds, dispatch) == [(ROWS, [24, 24])] * len(builds)


@pytest.mark.parametrize("dispatch", [None, False])
def test_a_shuffle_without_a_seed_and_held_out_rows(dispatch):
    def held_out(rank):
        base = source("generator", 4, first=-12, rows=15)
        base.take(12)
        return split(base.skip(12), rank)

    builds = [
        held_out,
        *(lambda _, n=n: source("arrow", n, rows=48 // n).shuffle() for n in (1, 8)),
    ]
    assert prepare_each(builds, dispatch) == [(ROWS, [24, 24])] * len(builds)


def test_the_jobs_own_stream_keeps_its_split_and_still_sets_the_epoch():
    def read(rank):
        stream = split(source("arrow", 4), rank)
        loader = Accelerator(cpu=True).prepare(DataLoader(stream, batch_size=2))
        own = numbers(stream)
        stream.set_epoch(3)
        return own, loader.dataset.epoch

    (first, epoch), (second, _) = results_of(run_ranks(read))
    assert (sorted(first + second), epoch) == (ROWS, 3)


def test_a_loader_that_is_prepared_for_one_process_keeps_its_split():
    def read(rank):
        loader = DataLoader(split(source("arrow", 4), rank), batch_size=2)
        return numbers(prepare_data_loader(loader, num_processes=1, process_index=0))

    first, second = results_of(run_ranks(read))
    assert sorted(first + second) == ROWS


def test_a_split_that_cannot_be_undone_is_refused():
    def prepare(rank):
        stream = split_dataset_by_node(source("arrow", 3), rank, 3)
        with pytest.raises(ValueError, match=r"parts \[0, 1\].*accelerate-split-twice"):
            Accelerator(cpu=True).prepare(DataLoader(stream))

    results_of(run_ranks(prepare))


@pytest.mark.parametrize("dispatch", [None, False])
def test_a_split_that_only_shimkit_kept_gives_way_to_accelerates(dispatch):
    """Up to datasets 5.1.0, which drops the split of a concatenation, this program is right."""
    if RELEASE.release >= (5, 2):
        pytest.skip("this release keeps the split itself")
    builds = [mix_of_splits, lambda rank: Wrapped(mix_of_splits(rank).map())]
    assert prepare_each(builds, dispatch) == [(ROWS, [24, 24])] * 2


@pytest.mark.parametrize("dispatch", [None, False])
@pytest.mark.parametrize("shards", [3, 8])
def test_a_checkpoint_finishes_its_epoch_as_it_was_saved(dispatch, shards):
    def prepared(rank):
        config = DataLoaderConfiguration(dispatch_batches=dispatch)
        stream = split(source("generator", shards, rows=48 // shards), rank)
        loader = Accelerator(cpu=True, dataloader_config=config).prepare(DataLoader(stream))
        return getattr(loader.dataset, "dataset", loader.dataset)  # Older releases wrap it.

    def resume(rank):
        for off in (["accelerate-split-twice"], []):
            with switched(off=off):
                rows = iter(first := prepared(rank))
                next(rows)
                state, rest = first.state_dict(), numbers(rows)
            (resumed := prepared(rank)).load_state_dict(state)
            with new_warnings() as warned:
                assert numbers(resumed) == rest
            assert ["accelerate-split-twice" in each for each in warned] == [True] * len(off)

    results_of(run_ranks(resume))


def test_a_job_that_skips_its_batches_may_load_a_state_from_behind_workers():
    first, resumed = (DataLoader(source("arrow", 4), num_workers=2) for _ in range(2))
    rows = iter(first)
    next(rows)
    with new_warnings():
        resumed.dataset.load_state_dict(first.dataset.state_dict())
    assert numbers(skip_first_batches(resumed, 1)) == numbers(rows)
