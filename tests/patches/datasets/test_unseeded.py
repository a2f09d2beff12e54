"""A shuffle or a random interleaving without a seed: between ranks, and across a resume."""

import itertools
import multiprocessing
import pickle

import pytest
import torch.distributed as dist
from datasets import Dataset, concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._streams import shared_seeds
from support.oracle import through_a_file
from support.patches import switched
from support.row_oracle import new_warnings, numbers, source
from support.streams import RELEASE

ROWS = list(range(48))


@pytest.fixture(autouse=True)
def _no_seeds_of_other_tests():
    shared_seeds._proposed.clear()
    with shared_seeds.as_another_rank():
        yield


def split(stream, rank):
    return split_dataset_by_node(stream, rank, 2)


def shuffled(shards=24, kind="generator"):
    return source(kind, shards, rows=48 // shards).shuffle(buffer_size=4)


def randomly_mixed(shards, **seed):
    parts = [source("generator", shards, first, rows=240 // shards) for first in (0, 1000)]
    return interleave_datasets(parts, [0.5, 0.5], **seed)


class Hidden(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def in_workers(stream):
    return DataLoader(stream, batch_size=None, num_workers=2)


def hidden(stream):
    return in_workers(Hidden(lambda: stream))


SPLITS = [
    lambda rank: split(concatenate_datasets([shuffled(1)]), rank),
    lambda rank: concatenate_datasets([split(source("arrow", 24, rows=2), rank)]).shuffle(),
    lambda rank: split(shuffled().map(), rank),
    lambda rank: split(shuffled(3, "arrow"), rank),
    lambda rank: split(source("arrow", 24, rows=2), rank).shuffle(),
    lambda rank: in_workers(split(shuffled(), rank)),
    lambda rank: hidden(split(shuffled(), rank)),
    lambda rank: shuffled().shard(2, rank),
]
if RELEASE.release >= (4, 6):  # Before, the last seed was for all steps.
    SPLITS.append(lambda rank: split(shuffled().shuffle(seed=0).shard(1, 0), rank))


def test_the_ranks_share_a_seed_and_each_run_has_a_new_one():
    def read(rank):
        return [numbers(build(rank)) for build in [*SPLITS, SPLITS[0]]]

    runs = [list(zip(*results_of(run_ranks(read)), strict=True)) for _ in range(2)]
    for first, second in itertools.chain(*runs):
        assert sorted(first + second) == ROWS
    assert all(one != other for one, other in zip(*runs, strict=True))
    assert runs[0][0] != runs[0][-1]  # So has each stream of one run.


def test_ranks_that_take_turns_at_a_random_interleaving():
    first, second = results_of(run_ranks(lambda rank: numbers(split(randomly_mixed(1), rank))))
    assert len({*first, *second}) == len(first) + len(second) > 200


def test_a_stream_that_rank_0_has_sent_to_the_others_keeps_its_seed():
    def read(rank):
        table = Dataset.from_dict({"i": ROWS}).to_iterable_dataset()
        sent = [concatenate_datasets([table.shuffle()])]
        dist.broadcast_object_list(sent)
        return numbers(split(sent[0], rank))

    assert sorted(itertools.chain(*results_of(run_ranks(read)))) == ROWS


def test_ranks_that_each_draw_a_sample_of_their_own_still_do():
    first, second = results_of(run_ranks(lambda rank: numbers(shuffled().shard(2, 0))))
    assert first != second


@pytest.mark.parametrize("read", [list, lambda stream: iter(in_workers(stream))])
def test_a_rank_without_a_process_group_raises(read):
    with pytest.raises(RuntimeError, match=r"datasets-unseeded-split.*seed=42"):
        read(SPLITS[0](1))


def test_one_process_may_build_the_streams_of_all_ranks():
    one = concatenate_datasets([shuffled(1)])
    for shares in ([SPLITS[0](0), SPLITS[0](1)], [split(one, 1), split(one, 0)]):
        assert sorted(numbers(itertools.chain(*shares))) == ROWS


def test_ranks_forked_after_an_unseeded_step_was_made_share_its_seed():
    mixed = randomly_mixed(1)
    rank = multiprocessing.get_context("fork").Process(target=lambda: list(split(mixed, 1)))
    rank.start()
    rank.join()
    assert rank.exitcode == 0


def test_a_split_that_does_not_depend_on_the_seed_needs_no_process_group():
    sound = [
        split_dataset_by_node(shuffled(), 0, 1),
        split(source("arrow", 4).shuffle(seed=0), 1),
        shuffled().shard(2, 1),
        split(randomly_mixed(1, seed=0), 1),
        split(randomly_mixed(2), 1),  # Each rank has shards of its own.
        split(randomly_mixed(1), 1).shuffle(seed=0),  # Reseeds the mix.
    ]
    assert all(map(numbers, sound))


@pytest.mark.skipif(RELEASE.release < (4, 6), reason="a worker reorders the shards later")
def test_workers_that_each_build_the_stream_share_a_seed():
    loader = in_workers(Hidden(shuffled))
    first, second = numbers(loader), numbers(loader)
    assert sorted(first) == sorted(second) == ROWS
    assert first != second


STREAMS = {
    "generator": shuffled,
    "arrow": lambda: shuffled(6, "arrow").map().with_format("numpy"),
    "twice": lambda: shuffled().skip(2).shuffle(buffer_size=3),
    "sharded": lambda: shuffled().shard(2, 1).shuffle(1, None, 3),
    "concatenated": lambda: concatenate_datasets([shuffled(), shuffled(2)]).shuffle(buffer_size=3),
    "interleaved": lambda: randomly_mixed(2).take(60),
}


@pytest.mark.parametrize("cut", [0, 11])
@pytest.mark.parametrize("name", STREAMS)
def test_a_resume_has_the_order_of_the_first_job_in_later_epochs_too(name, cut):
    first, second, third = (STREAMS[name]() for _ in range(3))
    rows = iter(first)
    numbers(itertools.islice(rows, cut))
    second.load_state_dict(through_a_file(first.state_dict()))
    delivered = numbers(itertools.islice(second, 3))
    third.load_state_dict(through_a_file(second.state_dict()))
    assert delivered + numbers(third) == numbers(rows)
    for stream in (first, third):
        stream.set_epoch(1)
    assert numbers(third) == numbers(first)


@pytest.mark.parametrize("cut", [1, 9])
def test_workers_resume_and_the_held_out_rows_are_the_first_jobs(cut):
    def build():
        base = shuffled()
        return base.take(5), StatefulDataLoader(base.skip(5), batch_size=None, num_workers=2)

    (held_out, first), (held_out_now, resumed) = build(), build()
    whole = numbers(first)
    before = numbers(itertools.islice(first, cut))
    resumed.load_state_dict(first.state_dict())
    assert before + numbers(resumed) == numbers(resumed) == whole
    assert numbers(held_out_now) == numbers(held_out)


def test_the_state_loads_without_the_patch_and_the_stream_pickles_as_plain_data():
    first, resumed = shuffled(), shuffled()
    next(iter(first))
    state = first.state_dict()
    with switched(off=["all"]):
        resumed.load_state_dict(state)
        assert numbers(resumed)
    assert b"shimkit." not in pickle.dumps(shuffled())


def test_ranks_with_orders_of_their_own_stay_apart_after_loading_rank_0s_state():
    def resume(rank):
        first, resumed = shuffled(), shuffled()
        rows = iter(first)
        next(rows)
        sent = [first.state_dict()]
        dist.broadcast_object_list(sent)
        resumed.load_state_dict(sent[0])
        with new_warnings():
            return numbers(rows), numbers(resumed)

    (uninterrupted, first), (_, second) = results_of(run_ranks(resume))
    assert uninterrupted == first != second
