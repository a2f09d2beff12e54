"""`base.take(n)` and `base.skip(n)` split `base` in one place, however the two are read."""

import copy
import functools
import gc
import itertools
import os
import pickle
import random
import weakref
from collections import Counter

import datasets
import pytest
import torch.distributed.checkpoint as dcp
from datasets import concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node
from datasets.fingerprint import Hasher
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shimkit import ShimkitWarning
from shimkit._rigs.streams import generated
from shimkit._verify.oracles import read_with_resumes
from support import streams
from support.oracle import only, through_a_file
from support.patches import switched
from support.row_oracle import in_worker, numbers, read_by_workers, source

PATCH = "datasets-held-out-leak"


def shuffled(stream, size=6):
    return stream.shuffle(seed=3, buffer_size=size)


def twice(batch):
    return {"i": [each for number in batch["i"] for each in (number, number + 500)]}


BASES = {
    "generator": lambda: source("generator", 4),
    "arrow": lambda: source("arrow", 6),
    "shuffled": lambda: shuffled(source("generator", 4)),
    "shuffled-arrow": lambda: shuffled(source("arrow", 20, rows=4), 30),
    "one-shard": lambda: shuffled(source("arrow", 1, rows=48)),
    "json": lambda: shuffled(streams.source("json", 48, 4).select_columns("i"), 20),
    "parquet": lambda: shuffled(streams.source("parquet", 61, 4).select_columns("i").map()),
    "filtered": lambda: shuffled(source("arrow", 4).filter(lambda row: row["i"] % 4)),
    "growing": lambda: shuffled(source("generator", 4)).map(twice, batched=True, batch_size=5),
    "numbered": lambda: source("generator", 4).map(lambda _, i: {"i": i}, with_indices=True),
    "mixed": lambda: shuffled(
        concatenate_datasets([source("arrow", 2), source("generator", 2, 50)])
    ),
    "interleaved": lambda: shuffled(
        interleave_datasets([source("arrow", 2), source("arrow", 2, 50)], [0.5, 0.5], seed=0)
    ),
    "skipped": lambda: shuffled(source("generator", 4)).skip(3),
    "taken": lambda: shuffled(source("arrow", 4)).take(40),
    "unseeded": lambda: source("generator", 4).shuffle(buffer_size=5),
}
OTHERS = range(9000, 9048)
USES = {
    "as-is": lambda stream: stream,
    "mapped": lambda stream: stream.map().with_format("numpy"),
    "tables": lambda stream: stream.with_format("arrow"),
    "shuffled": lambda stream: stream.shuffle(seed=4, buffer_size=5),
    "concatenated": lambda stream: concatenate_datasets([stream, source("arrow", 4, OTHERS[0])]),
    "mixed-and-shuffled": lambda stream: USES["shuffled"](USES["concatenated"](stream)),
}


def share(stream, rank, ranks, epoch):
    stream = split_dataset_by_node(stream, rank, ranks) if ranks > 1 else copy.copy(stream)
    stream.set_epoch(epoch)
    return stream


def by_rank(stream, workers=0, ranks=1, epoch=0):
    shares = [read_by_workers(share(stream, rank, ranks, epoch), workers) for rank in range(ranks)]
    return [[row for rows in each for row in rows if row not in OTHERS] for each in shares]


def read(stream, **how):
    return sorted(itertools.chain.from_iterable(by_rank(stream, **how)))


def halves(base, n, *, skip_first=False):
    return (base.skip(n), base.take(n))[::-1] if skip_first else (base.take(n), base.skip(n))


def draw_readers(rng, name):
    ranks = 1 if name == "unseeded" else rng.randint(1, 3)
    return {"workers": rng.randint(0, 3), "ranks": ranks, "epoch": rng.choice([0, 0, 1, 2])}


ROUNDS = int(os.environ.get("HELD_OUT_ROUNDS", "3"))


@pytest.mark.parametrize("name", BASES)
def test_the_take_has_the_first_rows_and_the_skip_all_others(name):
    rng = random.Random(name)
    for _ in range(ROUNDS):
        base, n = BASES[name](), rng.choice([1, 7, 20])
        whole = numbers(base)
        cut = halves(base, n, skip_first=rng.random() < 0.5)
        for half, expected in zip(cut, (whole[:n], whole[n:]), strict=True):
            use, how = rng.choice(list(USES)), draw_readers(rng, name)
            assert read(USES[use](half), **how) == sorted(expected), (n, use, how)


def read_one(build, how, reader, count, state):
    stream = share(build(), reader[0], how["ranks"], how["epoch"])
    with in_worker(reader[1], how["workers"]):
        if state is not None:
            stream.load_state_dict(state)
        rows = iter(stream)
        return numbers(itertools.islice(rows, count)), through_a_file(stream.state_dict())


@pytest.mark.parametrize("name", [each for each in BASES if each != "unseeded"])
def test_either_half_resumes_exactly(name):
    rng = random.Random(name)
    for half in [1, 0] * (ROUNDS // 3):
        use, how = rng.choice(list(USES)), draw_readers(rng, name)
        reader = rng.randrange(how["ranks"]), rng.randrange(max(how["workers"], 1))

        def build(use=use, half=half):
            return USES[use](halves(BASES[name](), 20)[half])

        job = functools.partial(read_one, build, how, reader)
        whole = job(None, None)[0]
        counts = [rng.randint(0, len(whole)), rng.randint(0, 3), None]
        delivered = list(itertools.chain(*read_with_resumes(job, counts)))
        assert delivered == whole, (half, use, how, reader, counts)


@pytest.mark.parametrize("name", ["generator", "shuffled", "shuffled-arrow", "numbered"])
@pytest.mark.parametrize("how", [{}, {"workers": 2, "epoch": 1}], ids=str)
def test_ranks_that_were_even_stay_so(name, how):
    for half in halves(BASES[name](), 10):
        first, second = by_rank(half, ranks=2, **how)
        assert len(first) == len(second)


def test_ranks_that_call_shard_stay_even():
    base = source("generator", 6)
    for half in halves(base, 9):
        shares = [numbers(half.shard(3, index)) for index in range(3)]
        assert sorted(itertools.chain(*shares)) == numbers(half)
        assert len(set(map(len, shares))) == 1


@pytest.mark.parametrize("how", [{"ranks": 4}, {"ranks": 2, "workers": 2, "epoch": 1}], ids=str)
def test_each_reader_of_the_skip_reads_little_but_its_own_shards(how):
    calls = Counter()
    rows = source("generator", 4, rows=500).map(lambda row: calls.update("x") or {})
    _, train = halves(shuffled(rows), 10)
    if train.num_shards == 1:  # On 5.0, a shuffle makes one shard of up to ten.
        _, train = halves(rows.shuffle(seed=3, buffer_size=6, max_buffer_input_shards=1), 10)
    assert len(read(train, **how)) == 1990
    assert calls["x"] < 2200


@pytest.mark.parametrize("name", ["shuffled", "interleaved"])
def test_each_epoch_of_either_half_has_its_own_order(name):
    for half in halves(BASES[name](), 20):
        assert len({tuple(by_rank(half, epoch=epoch)[0]) for epoch in range(3)}) == 3


@pytest.mark.parametrize("name", ["generator", "shuffled", "shuffled-arrow"])
@pytest.mark.parametrize("ranks", [2, 5])
def test_halves_that_are_cut_after_the_node_split(name, ranks):
    base = BASES[name]()
    cuts = [halves(split_dataset_by_node(base, rank, ranks), 4) for rank in range(ranks)]
    held_out = sorted(row for take, _ in cuts for row in numbers(take))
    for how in ({"workers": 2}, {"epoch": 1}):
        taken, skipped = ([row for cut in cuts for row in read(cut[k], **how)] for k in (0, 1))
        assert sorted(taken) == held_out
        assert sorted(taken + skipped) == read(base)


@pytest.mark.parametrize("name", ["generator", "shuffled-arrow"])
def test_a_split_in_three(name):
    base = BASES[name]()
    whole, (test, rest) = numbers(base), halves(base, 5)
    validation, train = halves(rest, 8)
    assert read(test, workers=3) == sorted(whole[:5])
    assert read(validation, ranks=2) == sorted(whole[5:13])
    assert read(train, ranks=2, workers=2, epoch=1) == sorted(whole[13:])


PARTS = {
    "from the start": lambda s: (s.take(12), s.skip(12).take(4), s.skip(16)),
    "backwards": lambda s: (s.skip(16), s.skip(12).take(4), s.take(12))[::-1],
    "inside a take": lambda s: (s.take(12), s.take(16).skip(12), s.skip(16)),
    "pages": lambda s: [s.skip(start).take(12) for start in range(0, 48, 12)],
    "pages after a take": lambda s: [s.take(12), *(s.skip(n).take(12) for n in (12, 24, 36))],
}


@pytest.mark.parametrize("name", PARTS)
def test_parts_that_are_each_counted_from_the_start(name):
    """Without the patch these are sound as long as all have the same readers."""
    parts = PARTS[name](BASES["generator"]())
    for how in ({"workers": 2}, {"ranks": 2}):
        assert sorted(row for part in parts for row in read(part, **how)) == list(range(48))


@pytest.mark.parametrize("is_made_first", [False, True])
def test_a_smaller_take_stays_within_the_held_out_rows(is_made_first):
    base = BASES["generator"]()
    sample = base.take(4) if is_made_first else None
    _, train = halves(base, 12)
    assert not set(read(sample or base.take(4), workers=2)) & set(read(train, workers=2))


def test_a_skip_that_resumes_the_training_half_counts_in_each_worker():
    _, train = halves(BASES["generator"](), 12)
    whole = read_by_workers(train, 2)
    assert read_by_workers(train.skip(6), 2) == [rows[3:] for rows in whole]


def test_a_stream_that_is_built_once_for_each_half():
    validation, train = BASES["shuffled"]().take(9), BASES["shuffled"]().skip(9)
    assert sorted(numbers(validation) + read(train, workers=2, epoch=1)) == list(range(48))


def load(stream, workers, **options):
    return numbers(DataLoader(stream, batch_size=None, num_workers=workers, **options))


@pytest.mark.parametrize("order", [("take", "skip"), ("skip", "take")], ids=str)
def test_what_one_half_delivered_before_the_other_was_made_stands(order):
    base = BASES["generator"]()
    first = load(getattr(base, order[0])(8), workers=2)
    second = getattr(base, order[1])(8)
    with switched(off=[PATCH]):
        as_it_was = read_by_workers(second, 2)
    assert read_by_workers(second, 2) == as_it_was
    for how in ({}, {"ranks": 2}, {"workers": 3}):
        assert sorted(first + read(second, **how)) == list(range(48))


def test_a_take_that_was_read_earlier_does_not_keep_a_new_pair_apart():
    load(BASES["generator"]().take(8), workers=2)
    validation, train = halves(BASES["generator"](), 8)
    assert sorted(numbers(validation) + read(train, workers=2)) == list(range(48))


def test_a_reader_of_the_whole_stream_says_so_once(caplog):
    _, train = halves(BASES["generator"]().map(lambda row, _: row, with_indices=True), 8)
    read(train, workers=2)
    assert caplog.text.count("datasets-held-out-leak: each of 2 readers") == 1


def test_parts_that_are_each_read_before_the_next_is_made():
    build = BASES["generator"]
    halves_built_apart = load(build().take(8), workers=2) + load(build().skip(8), workers=2)
    base = build()
    pages = [row for start in (0, 16, 32) for row in load(base.skip(start).take(16), workers=2)]
    assert sorted(halves_built_apart) == sorted(pages) == list(range(48))


@pytest.mark.parametrize("name", ["generator", "shuffled-arrow"])
def test_one_half_alone_and_one_reader_of_both_are_as_they_were(name):
    def rows_and_states():
        base = BASES[name]()
        lone = [by_rank(half, workers=2, ranks=2) for half in (base.skip(9), base.take(8))]
        both = halves(base, 20)
        fingerprints = list(map(Hasher.hash, both))
        rows = [numbers(itertools.islice(half, 5)) for half in both]
        return lone, fingerprints, rows, [half.state_dict()["examples_iterable"] for half in both]

    rows_and_states()  # A first read fills caches in the tables.
    with switched(off=[PATCH]):
        expected = rows_and_states()
    assert rows_and_states() == expected


def test_a_lone_half_pickles_without_a_trace_and_a_pair_stays_one():
    base = datasets.Dataset.from_dict({"i": range(48)}).to_iterable_dataset(4)
    train = base.skip(8)
    assert b"shimkit" not in pickle.dumps(train)
    base.take(8)
    assert read(pickle.loads(pickle.dumps(train)), workers=2) == list(range(8, 48))


def test_real_workers_resume_the_skip():
    def loader():
        return StatefulDataLoader(halves(BASES["parquet"](), 20)[1], None, num_workers=2)

    first, resumed = loader(), loader()
    before = numbers(itertools.islice(first, 30))
    resumed.load_state_dict(first.state_dict())
    assert sorted(before + numbers(resumed)) == sorted(numbers(BASES["parquet"]())[20:])


def test_a_worker_that_reads_batches_gets_the_whole_skip():
    """`iter()` does not share a stream out."""
    validation, train = halves(BASES["shuffled"](), 9)
    train.set_epoch(1)
    with in_worker(1, 2):
        rows = numbers(train.iter(batch_size=4))
    assert sorted(numbers(validation) + rows) == list(range(48))


def on_rank_0(half=1):
    return split_dataset_by_node(halves(generated(48, shards=4), 8)[half], 0, 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("half", [0, 1])
def test_a_distributed_checkpoint(half):
    first, resumed = on_rank_0(half), on_rank_0(half)
    before = numbers(itertools.islice(first, 2))
    dcp.save({"data": first}, checkpoint_id="saved", no_dist=True)
    dcp.load({"data": resumed}, checkpoint_id="saved", no_dist=True)
    assert before + numbers(resumed) == numbers(on_rank_0(half))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_old_checkpoint_finishes_its_epoch_as_it_was():
    with only([]):
        first = on_rank_0()
        rows = iter(first)
        next(rows)
        dcp.save({"data": first}, checkpoint_id="saved", no_dist=True)
        rest = numbers(rows)
    resumed = on_rank_0()
    dcp.load({"data": resumed}, checkpoint_id="saved", no_dist=True)
    with pytest.warns(ShimkitWarning, match=PATCH):
        assert numbers(resumed) == rest
    assert numbers(resumed) == numbers(on_rank_0()) != rest


@pytest.mark.skipif(streams.RELEASE.release >= (5, 2), reason="upstream keeps the split")
def test_halves_of_a_mix_of_splits_that_are_split_again():
    def cut(rank):
        parts = [split_dataset_by_node(source("generator", 2, k), rank, 2) for k in (0, 24)]
        cuts = halves(concatenate_datasets(parts), 8)
        return [numbers(split_dataset_by_node(half, rank, 2)) for half in cuts]

    assert sorted(itertools.chain(*cut(0), *cut(1))) == list(range(48))


def test_a_half_never_borrows_the_steps_of_a_stream_that_only_looks_like_its_own():
    class Shift:
        def __init__(self, by):
            self.by = by

        def __call__(self, row):
            return {"i": row["i"] + self.by}

    for_validation, for_training = (BASES["shuffled"]().map(Shift(by)) for by in (1000, 0))
    load(for_validation.take(8), workers=2)
    rows = read(for_training.skip(8), ranks=2)
    assert len(set(rows)) == 40
    assert max(rows) < 1000


def test_the_data_is_freed_with_its_streams():
    base = datasets.Dataset.from_dict({"i": range(20)}).to_iterable_dataset(4)
    shard = weakref.ref(base._ex_iterable.kwargs["shards"][0])
    assert len(load(base.take(7), workers=2) + numbers(base.skip(7))) == 20
    del base
    gc.collect()
    gc.collect()  # The first lets go of what refers to the shard.
    assert shard() is None
