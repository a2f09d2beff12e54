"""Reported pipelines with their right rows, and valid programs that a cure could have broken."""

import copy
import functools
import itertools
import pickle
import sys

import pytest
from datasets import IterableDataset, concatenate_datasets, interleave_datasets
from datasets.distributed import split_dataset_by_node
from datasets.fingerprint import Hasher
from numpy.random import default_rng
from torch.utils.data import DataLoader

from shimkit import ShimkitWarning
from shimkit._rigs.ranks import results_of, run_ranks
from support.docs import assert_examples_run
from support.oracle import ROW_PATCHES
from support.patches import state_of, switched
from support.row_oracle import Case, in_worker, numbers, read_by_workers, source
from support.streams import RELEASE

interleave = functools.partial(interleave_datasets, stopping_strategy="all_exhausted")
MIXES = pytest.mark.parametrize("mix", [concatenate_datasets, interleave], ids=["concat", "mix"])


def stream(shards, first=0, kind="generator"):
    """Shards of five numbered rows, each in one table."""
    return source(kind, shards, first, rows=5, table_rows=5)


def split(dataset, rank):
    return split_dataset_by_node(dataset, rank, 2)


def load(dataset, workers):
    return numbers(DataLoader(dataset, batch_size=None, num_workers=workers))


def skip_unless_split_is_kept(mix):
    name = "interleaving" if mix is interleave else "concatenation"
    if state_of(f"datasets-{name}-split") != "applied":
        pytest.skip("this release keeps the split itself")


def test_a_skip_after_the_split_skips_on_each_rank():
    shares = [numbers(split(stream(6), rank).skip(2)) for rank in (0, 1)]
    assert shares == [
        [2, 3, 4, *range(10, 15), *range(20, 25)],
        [7, 8, 9, *range(15, 20), *range(25, 30)],
    ]


def test_interleaving_keeps_the_split():
    mixed = interleave([split(stream(2), 1), split(stream(2, 100), 1)])
    assert numbers(mixed) == [5, 105, 6, 106, 7, 107, 8, 108, 9, 109]


def test_two_workers_read_all_of_an_uneven_concatenation():
    assert sorted(load(concatenate_datasets([stream(4), stream(1, 20)]), 2)) == list(range(25))


@pytest.mark.parametrize("n", [0, 4, 5, 10, 11, 20, 21])
@pytest.mark.parametrize("format_type", [None, "arrow"])
def test_a_skip_over_tables(n, format_type):
    skipped = stream(4, kind="arrow").skip(n).with_format(format_type)
    assert numbers(skipped) == numbers(skipped.iter(batch_size=3)) == list(range(n, 20))


def test_an_all_arrow_worker_formats_every_row():
    mixed = concatenate_datasets([stream(1, kind="arrow"), stream(1, 5)]).with_format("torch")
    rows = sorted(DataLoader(mixed, batch_size=None, num_workers=2), key=lambda row: row["i"])
    assert [row["i"].tolist() for row in rows] == list(range(10))


def test_epoch_two_of_a_shuffled_take_is_the_same_after_epoch_one():
    used, fresh = (stream(6).shuffle(seed=3).map().take(18) for _ in range(2))
    orders = []
    for epoch in (0, 1, 2, 0):
        used.set_epoch(epoch)
        orders.append(numbers(used))
    fresh.set_epoch(2)
    assert numbers(fresh) == orders[2] != orders[1] != orders[0] == orders[3]


def test_a_skip_has_a_second_epoch():
    skipped = stream(2).skip(4)
    skipped.set_epoch(1)
    assert numbers(skipped) == list(range(4, 10))


def test_columns_side_by_side_stay_paired_in_workers():
    joined = concatenate_datasets(
        [stream(2), stream(3, 100).rename_column("i", "j").take(10)], axis=1
    )
    rows = [(row["i"], row["j"]) for row in DataLoader(joined, batch_size=None, num_workers=2)]
    assert rows == [(row, 100 + row) for row in range(10)]


def labelled():
    return stream(2).map(lambda row: {"label": row["i"]})


def halve(batch):
    return {"i": batch["i"][::2]}


async def halve_later(batch):
    return halve(batch)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (halve, {}),
        (halve_later, {}),
        (lambda column: {"i": column[::2]}, {"input_columns": "i"}),
        (lambda batch, indices: halve(batch), {"with_indices": True}),
        (lambda batch: {"new": batch["i"] * 2}, {"remove_columns": "i"}),
    ],
)
def test_a_map_that_would_pair_rows_wrongly_raises(function, options):
    with pytest.raises(ValueError, match=r"Column lengths mismatch.*'label'"):
        list(labelled().map(function, batched=True, batch_size=4, **options))


def test_a_map_may_change_the_length_of_all_that_it_keeps():
    def pick(column, indices, step):
        return {"i": column[::step], "at": indices[::step]}

    options = {"input_columns": "i", "with_indices": True, "fn_kwargs": {"step": 2}}
    picked = labelled().map(pick, batched=True, batch_size=4, remove_columns="label", **options)
    assert list(picked) == [{"i": row, "at": row} for row in range(0, 10, 2)]


@pytest.mark.skipif(RELEASE.release >= (5, 0, 1), reason="upstream itself refuses it")
@pytest.mark.parametrize("format_type", [None, "numpy"])
def test_a_column_that_the_next_step_drops_may_have_any_length(format_type):
    halved = labelled().with_format(format_type).map(halve, batched=True, batch_size=4)
    for kept in (halved.remove_columns("label"), halved.select_columns("i")):
        assert numbers(kept) == list(range(0, 10, 2))


@MIXES
@pytest.mark.parametrize("workers", [0, 2])
def test_a_mix_that_is_split_again_is_split_once(mix, workers):
    skip_unless_split_is_kept(mix)

    def read(rank):
        mixed = mix([split(stream(4), rank), split(stream(4, 100), rank)]).skip(6).map()
        return read_by_workers(split(mixed, rank), workers)

    with switched(off=["all"]):
        expected = [read(0), read(1)]
    assert [read(0), read(1)] == expected


@MIXES
def test_a_kept_split_is_not_split_by_shard_in_silence(mix):
    skip_unless_split_is_kept(mix)
    mixed = mix([split(stream(4), 1), split(stream(4, 100), 1)])
    with pytest.warns(ShimkitWarning, match="only 1/2 of the rows"):
        mixed.shard(2, 1)


@MIXES
def test_in_a_process_group_a_kept_split_gives_way_to_shard_by_rank_only(mix):
    skip_unless_split_is_kept(mix)

    def read(rank):
        mixed = mix([split(stream(4), rank), split(stream(4, 100), rank)])
        return numbers(mixed.shard(2, rank)), numbers(mixed.shard(2, 0)), numbers(mixed.shard(2, 1))

    by_rank, first_half, second_half = (
        a + b for a, b in zip(*results_of(run_ranks(read)), strict=True)
    )
    assert sorted(by_rank) == sorted(first_half + second_half) == [*range(20), *range(100, 120)]


@MIXES
def test_inputs_that_are_split_differently_are_reported(mix):
    skip_unless_split_is_kept(mix)
    with pytest.warns(ShimkitWarning, match="every rank reads all rows"):
        mixed = mix([split(stream(2), 0), stream(2, 10)])
    assert sorted(numbers(mixed)) == list(range(20))


@pytest.mark.skipif(RELEASE.release >= (4, 6), reason="upstream accepts an unseeded shuffle")
@MIXES
def test_a_mix_keeps_its_split_through_a_shuffle_by_a_generator(mix):
    mixes = [mix([split(stream(2), rank), split(stream(2, 10), rank)]) for rank in (0, 1)]
    rows = [row for each in mixes for row in numbers(each.shuffle(generator=default_rng(0)))]
    assert sorted(rows) == list(range(20))


def test_a_subclass_that_only_borrows_the_name_can_be_loaded():
    class Shell(IterableDataset):
        def __init__(self):
            pass

        def __iter__(self):
            yield {"i": 7}

    stream(1).shuffle()  # Now the class is one of torch's, and a warning has work to do.
    assert load(Shell(), 0) == [7]


SOUND = [
    Case("arrow", 4, ("skip-2", "take-4", "map-batched")),
    Case("arrow", 2, ("concat-generator-1", "torch")),
    Case("generator", 4, ("shuffle", "interleave", "split"), ranks=2, epoch=1),
    Case("generator", 3, ("split", "skip-2"), ranks=2),
]


@pytest.mark.parametrize("case", SOUND, ids=str)
def test_a_sound_stream_hashes_as_it_did(case):
    def fingerprints():
        dataset = case.build()
        built = Hasher.hash(dataset)
        next(iter(dataset))
        return built, Hasher.hash(dataset), Hasher.hash(copy.deepcopy(dataset))

    # On some releases, no node split by rows is sound without that patch.
    with switched(off=[each for each in ROW_PATCHES if each != "datasets-node-split"]):
        expected = fingerprints()
    assert fingerprints() == expected


MENDED = [
    Case("arrow", 4, ("split", "skip-5", "shard"), ranks=2),
    Case("arrow", 2, ("split", "interleave", "concat-arrow-2"), ranks=2),
    Case("generator", 2, ("shuffle", "take-4"), epoch=2),
]


@pytest.mark.parametrize("case", MENDED, ids=str)
def test_a_mended_stream_pickles_without_any_class_of_ours(case):
    class WithoutShimkit(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("shimkit")
            return super().find_class(module, name)

    dataset = case.build()
    rows = numbers(dataset)
    with open("dataset.pickle", "w+b") as file:
        pickle.dump(dataset, file)
        file.seek(0)
        assert numbers(WithoutShimkit(file).load()) == rows


@pytest.mark.parametrize(("kind", "workers"), [("arrow", 0), ("generator", 3)])
def test_no_call_is_added_per_row(kind, workers):
    def calls(rows):
        parts = [split(source(kind, 4, rows=rows), 0), split(source("arrow", 4, rows=rows), 0)]
        dataset = concatenate_datasets(parts).skip(5).take(1000).with_format("numpy")
        counter = itertools.count()

        def note(frame, event, _):
            if event == "call" and frame.f_globals.get("__name__", "").startswith("shimkit"):
                next(counter)

        with in_worker(0, workers):
            sys.setprofile(note)
            try:
                list(dataset)
            finally:
                sys.setprofile(None)
        return next(counter)

    with switched(off=["all"]), switched(on=ROW_PATCHES):
        few, many = calls(12), calls(52)
    # At least 80 more rows. The garbage collector makes a few calls when it likes.
    assert few > 0
    assert many < few + 20


@pytest.mark.skipif(RELEASE.release != (5, 0, 0), reason="the page shows one release")
def test_the_manuals_examples_run():
    assert_examples_run("docs/rows.md")
