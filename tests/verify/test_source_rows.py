"""Where each rank makes other rows, `overlap` and `complete` judge the rows that go in."""

import itertools
import random

import datasets
import pytest
import torch
from datasets import interleave_datasets
from datasets.distributed import split_dataset_by_node

import shimkit


def documents(count=96, first=0):
    tokens = [[10 * row + at for at in range(row % 6 + 1)] for row in range(first, first + count)]
    return datasets.Dataset.from_dict({"tokens": tokens}).to_iterable_dataset(4)


def pack(rows):
    tokens = [token for row in rows["tokens"] for token in row]
    return {"tokens": [tokens[at : at + 16] for at in range(0, len(tokens) - 15, 16)]}


def packed(stream):
    return stream.map(pack, batched=True, batch_size=30)


class Packer(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        tokens = (token for row in self.rows for token in row["tokens"])
        return iter(lambda: list(itertools.islice(tokens, 16)), [])


def checks(build, **options):
    return {each.check: each for each in shimkit.verify(build, **options).checks}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sound_packed_stream_passes(workers):
    def build():
        return packed(documents()).map(lambda row: row | {"labels": row["tokens"]})

    report = shimkit.verify(build, ranks=2, workers=workers)
    assert report.ok, report
    assert report.checks[3].detail == "judged on the input of map(pack): all 96 rows reach it."


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (lambda stream: packed(stream).shuffle(seed=0, buffer_size=4), "map(pack)"),
        (lambda stream: stream.map(lambda row: {"noise": random.random()}), "map()"),
        (Packer, "Packer"),
    ],
    ids=["packing", "noise", "a class"],
)
def test_faults_below_the_step_still_show(step, name):
    def halved(rank, size):
        share = split_dataset_by_node(documents(), rank, size)
        return step(share.filter(lambda row: size == 1 or row["tokens"][0] % 20))

    def never_split(rank, size):
        return step(documents().shuffle(seed=rank, buffer_size=9))

    sound = checks(lambda r, n: step(split_dataset_by_node(documents(), r, n)), ranks=2)
    assert (sound["overlap"].ok, sound["complete"].ok) == (True, True)
    lost = checks(halved, ranks=2)["complete"]
    assert lost.ok is False
    assert lost.detail.startswith(f"judged on the input of {name}: 48 of 96 rows reach no rank.")
    # A class may be what splits the stream that it holds.
    assert checks(never_split, ranks=2)["overlap"].ok is (None if step is Packer else False)


def test_packing_that_cannot_be_looked_into_is_unproven():
    rows = list(documents(95))
    found = checks(lambda rank, size: Packer(rows[rank::size]), ranks=2)
    assert (found["overlap"].ok, found["complete"].ok) == (None, None)


def test_a_map_does_not_excuse_a_take_above_it():
    def build(rank, size):
        return split_dataset_by_node(documents(), rank, size).map(dict).take(40 // size)

    assert checks(build, ranks=2)["complete"].ok is False


def test_source_rows_beyond_the_budget_leave_it_unproven():
    assert checks(lambda: packed(documents()), ranks=2, max_rows=40)["complete"].ok is None


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_mix_that_leaves_rows_unread_says_how_many(ranks):
    def build(**options):
        return interleave_datasets([documents(), documents(48, 500)], [0.6, 0.4], 0, **options)

    read = sum(len(list(split_dataset_by_node(build(), rank, ranks))) for rank in range(ranks))
    found = checks(build, ranks=ranks)["complete"]
    assert read < 144
    assert found.ok is True
    assert f"leaves {144 - read} of 144 source rows unread" in found.detail
    whole = checks(lambda: build(stopping_strategy="all_exhausted"), ranks=ranks)["complete"]
    assert (whole.ok, "unread" in whole.detail) == (True, False)
