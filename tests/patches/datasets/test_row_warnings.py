"""A warning that is not expected fails any test, so each sound pipeline here is a check too."""

import itertools
import multiprocessing

import datasets
import pytest
from datasets import concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset

from shimkit import ShimkitWarning
from support import streams
from support.row_oracle import new_warnings, numbers, read_by_workers, source
from support.streams import RELEASE

BASES = {
    "plain": lambda: source("generator", 4),
    "shuffled": lambda: source("arrow", 4).shuffle(seed=3, buffer_size=30),
    "json": lambda: streams.source("json", 48, 4).select_columns("i").shuffle(seed=3),
    "table": lambda: (
        datasets.Dataset.from_dict({"i": range(48)}).to_iterable_dataset(4).map().shuffle(seed=3)
    ),
}
USES = {
    "as-is": lambda stream: stream,
    "mapped": lambda stream: stream.map().with_format("numpy"),
    "shuffled": lambda stream: stream.shuffle(seed=4),
    "concatenated": lambda stream: concatenate_datasets([stream, source("arrow", 4, 1000)]),
    "mixed-and-shuffled": lambda stream: USES["shuffled"](USES["concatenated"](stream)),
}


def read(stream, workers=0, ranks=1, epoch=0):
    rows = set()
    for rank in range(ranks):
        share = split_dataset_by_node(stream, rank, ranks) if ranks > 1 else stream
        share.set_epoch(epoch)
        rows.update(itertools.chain.from_iterable(read_by_workers(share, workers)))
    return rows


@pytest.mark.parametrize("base", BASES)
def test_a_held_out_take_is_reported_just_when_it_leaks(base):
    ways = [({}, {}), ({}, {"epoch": 1}), ({}, {"workers": 2}), ({"workers": 2}, {"workers": 2})]
    ways += [({}, {"ranks": 2}), ({}, {"ranks": 3}), ({"workers": 1}, {"workers": 3})]
    wrong = []
    # Half of the grid for each base, to save time.
    grid = list(itertools.product(USES, ways))[list(BASES).index(base) // 2 :: 2]
    for use, (validating, training) in grid:
        with new_warnings() as warned:
            stream = BASES[base]()
            validation, train = stream.take(20), USES[use](stream.skip(20))
            del stream
            leaked = read(validation, **validating) & read(train, **training)
        if len(warned) != bool(leaked):
            wrong.append((use, validating, training, len(leaked), warned))
    assert wrong == []


def test_the_leak_is_reported_once_in_the_main_process_and_its_remedy_works(capfd):
    class Packed(IterableDataset):
        def __init__(self, rows):
            self.rows = rows

        def __iter__(self):
            return iter(self.rows)

    base = BASES["shuffled"]()
    validation, train = base.take(20), DataLoader(Packed(base.skip(20)), None, num_workers=2)
    with new_warnings() as warned:
        assert set(numbers(validation)) & set(numbers(train))
        list(train)
    assert [message[:36] for message in warned] == ["Up to 20 of the rows held out by tak"]
    assert "held out" not in capfd.readouterr().err

    remedy = warned[0].partition("by content: ")[2].replace("'id'", "'i'")
    names = {"base": base}
    exec(remedy, names)
    assert read(names["train"], 2, 2, 1) == set(range(48)) - set(numbers(names["validation"]))


def test_a_later_epoch_is_reported_before_validation_has_run():
    base = BASES["shuffled"]()
    _, train = base.take(20), base.skip(20)
    with pytest.warns(ShimkitWarning, match=r"set_epoch\(1\)"):
        read(train, epoch=1)


def test_a_skip_or_a_take_alone_is_sound():
    base = BASES["shuffled"]()
    base.take(20), base.skip(20)
    again = BASES["shuffled"]()
    assert len(list(again.take(3))) == 3
    assert len(read(again.skip(20), epoch=1)) == 28
    assert len(read(again.take(7), epoch=2)) == 7


def test_a_look_at_the_first_rows_says_nothing_of_how_they_will_be_read():
    base = BASES["plain"]()
    validation, train = base.take(20), base.skip(20)
    next(iter(validation)), next(iter(train))
    assert read(train, workers=2).isdisjoint(read(validation, workers=2))


def test_both_halves_split_between_the_same_ranks_are_sound():
    base = BASES["plain"]()
    validation, train = base.take(20), base.skip(20)
    assert read(validation, ranks=2).isdisjoint(read(train, ranks=2, epoch=1))


def test_cuts_of_streams_that_only_look_alike_are_not_paired():
    def build(first):
        return datasets.IterableDataset.from_generator(
            lambda: ({"i": first + i} for i in range(30))
        )

    assert read(build(0).shuffle(seed=3).take(9)).isdisjoint(
        read(build(100).shuffle(seed=3).skip(9), epoch=1)
    )


def randomly_mixed(shards, **seed):
    parts = [source("generator", shards), source("generator", shards, 100)]
    return interleave_datasets(parts, [0.5, 0.5], **seed)


@pytest.mark.skipif(RELEASE.release < (4, 6), reason="upstream raises")
@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize("is_split_first", [False, True])
def test_an_unseeded_shuffle_under_a_split_is_reported(shards, is_split_first):
    stream = source("arrow", shards)
    if is_split_first:
        stream = split_dataset_by_node(stream, 1, 2).shuffle()
    else:
        stream = split_dataset_by_node(stream.shuffle().map(), 1, 2)
    with pytest.warns(ShimkitWarning, match=r"About 25% of the rows.*shuffle\(seed=42\)"):
        iter(DataLoader(stream))


def test_an_unseeded_interleaving_is_reported_where_ranks_take_turns():
    with pytest.warns(ShimkitWarning, match=r"random interleaving.*About 30%"):
        list(split_dataset_by_node(randomly_mixed(2), 0, 3))


def test_sound_shuffles_are_not_reported():
    stream = source("arrow", 4)
    sound = [
        split_dataset_by_node(stream.shuffle(), 0, 1),
        split_dataset_by_node(stream.shuffle(seed=0), 0, 2),
        stream.shard(2, 1).shuffle(),
        split_dataset_by_node(randomly_mixed(1, seed=0), 0, 2),
        split_dataset_by_node(randomly_mixed(2), 0, 2),  # Each rank has shards of its own.
        split_dataset_by_node(randomly_mixed(1), 0, 2).shuffle(seed=0),  # Reseeds the mix.
    ]
    assert all(map(numbers, sound))


def test_ranks_forked_after_an_unseeded_step_was_made_share_its_seed():
    mixed = randomly_mixed(1)
    rank = multiprocessing.get_context("fork").Process(
        target=lambda: list(split_dataset_by_node(mixed, 0, 2))
    )
    rank.start()
    rank.join()
    assert rank.exitcode == 0
