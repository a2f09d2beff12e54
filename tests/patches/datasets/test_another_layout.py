"""Streams that are resumed on one layout after another. One process plays all the ranks."""

import collections
import io
import itertools
import pickle
import random

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shimkit._loaders.position import Layout, Place, Stamp, new_entry
from shimkit._loaders.resharing import reshare
from shimkit._loaders.tracker import track

READS = collections.Counter()


def counted(row):
    READS["rows"] += 1
    return row


def numbers(start, stop, shards):
    return datasets.Dataset.from_dict({"row": range(start, stop)}).to_iterable_dataset(shards)


def random_stream(chance):
    shards = chance.choice([1, 2, 3, 4, 6, 12])
    stream = numbers(0, chance.choice([48, 60, 61, 70]), shards)
    if chance.random() < 0.3:
        stream = datasets.interleave_datasets([stream, numbers(100, 160, shards)])
    if chance.random() < 0.4:
        modulus = chance.randint(3, 7)
        stream = stream.filter(lambda row: row["row"] % modulus)
    if chance.random() < 0.5:
        stream = stream.shuffle(seed=chance.randrange(9), buffer_size=chance.randint(1, 9))
    return stream


class Rank:
    def __init__(self, stream, kind, rank, layout, entry=None):
        self.place = Place(rank, rank, layout)
        self.loader = kind(
            split_dataset_by_node(stream, rank, layout.ranks),
            layout.batch_size,
            num_workers=layout.workers,
        )
        track(self.loader).resume(entry and reshare(self.loader, self.place, entry, "test"))

    def read(self, batches=None):
        self.batches = iter(self.loader)
        return [batch["row"].tolist() for batch in itertools.islice(self.batches, batches)]

    def position(self):
        state = self.loader.state_dict() if hasattr(self.loader, "state_dict") else None
        return track(self.loader).position(self.loader, self.place, state)


def run(stream, kind, layout, entry=None, batches=None):
    """Return each rank's batches, and the checkpoint after them."""
    read, positions = [], []
    for number in range(layout.ranks):
        rank = Rank(stream, kind, number, layout, entry)
        read.append(rank.read(batches))
        positions.append(rank.position())
    torch.save(new_entry(Stamp(attempt="a", save=1), layout, positions), file := io.BytesIO())
    file.seek(0)
    return read, torch.load(file, weights_only=False)


def rows_of(read):
    return [row for batches in read for batch in batches for row in batch]


def steps_of(read, accumulation):
    steps = collections.defaultdict(list)
    for batches in read:
        for index, batch in enumerate(batches):
            steps[index // accumulation] += batch
    return [sorted(rows) for rows in steps.values()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(40))
def test_any_chain_of_layouts_holds_each_row_once(seed):
    chance = random.Random(seed)
    stream, kind = random_stream(chance), chance.choice([DataLoader, StatefulDataLoader])
    workers = [0, 1, 2] if seed % 10 == 0 else [0]
    layouts = [
        Layout(chance.randint(1, 4), chance.choice(workers), chance.randint(1, 3), split="nodes")
        for _ in range(chance.randint(2, 4))
    ]
    whole, _ = run(stream, kind, layouts[0])
    is_even, trained, entry = len(set(map(len, whole))) == 1, [], None
    for layout in layouts[:-1]:
        read, saved = run(stream, kind, layout, entry, cut := chance.randint(1, 3))
        if min(map(len, read)) < cut:
            break
        trained, entry = trained + rows_of(read), saved
    last = layouts[-1] if entry else layouts[0]
    rest, _ = run(stream, kind, last, entry)
    counts = collections.Counter(trained + rows_of(rest))
    assert counts.keys() == set(rows_of(whole))
    # A rank repeats a row only where it would otherwise sit out a step.
    singles = sum(len(batch) == 1 for batches in rest for batch in batches)
    room = sum(map(len, whole)) * layouts[0].batch_size - len(counts)
    assert counts.total() - len(counts) <= min(singles + len(trained), room + 3 * len(layouts))
    if is_even:
        assert len(set(map(len, rest))) == 1


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("ranks", [(4, 3, 2), (2, 3, 4), (1, 4, 1), (3, 3, 6)], ids=str)
@pytest.mark.parametrize("shards", [1, 12])
def test_the_same_global_batch_gives_the_same_steps(shards, ranks, kind):
    stream = numbers(0, 144, shards).shuffle(seed=1, buffer_size=5)
    layouts = [Layout(each, 0, 12 // each, split="nodes") for each in ranks]
    steps, entry = [], None
    for layout, cut in zip(layouts, (3, 4, None), strict=True):
        read, entry = run(stream, kind, layout, entry, cut)
        steps += steps_of(read, 1)
    assert steps == steps_of(run(stream, kind, layouts[0])[0], 1)


def test_a_later_resume_in_that_epoch_goes_straight_to_its_rows():
    stream = numbers(0, 2400, 4).map(counted)
    four, two = Layout(4, 0, 2, split="nodes"), Layout(2, 0, 4, split="nodes")
    _, entry = run(stream, StatefulDataLoader, four, batches=5)
    _, entry = run(stream, StatefulDataLoader, two, entry, batches=285)
    READS.clear()
    rest, _ = run(stream, StatefulDataLoader, two, entry)
    assert len(rows_of(rest)) == 80
    assert READS["rows"] < 400


def test_a_stream_that_depends_on_the_rank_in_other_ways_is_refused():
    def seeded_by(rank, layout, entry=None):
        stream = numbers(0, 96, 4).shuffle(seed=rank, buffer_size=9)
        return Rank(stream, StatefulDataLoader, rank, layout, entry)

    two = Layout(2, 0, 4, split="nodes")
    ranks = [seeded_by(rank, two) for rank in range(2)]
    for rank in ranks:
        rank.read(2)
    entry = new_entry(Stamp(attempt="a", save=1), two, [rank.position() for rank in ranks])
    with pytest.raises(ValueError, match=r"world size was 2 and is now 1.*SHIMKIT_DISABLE=test"):
        seeded_by(0, two._replace(ranks=1), entry)


def test_a_position_grows_with_the_ranks_and_no_faster():
    def size(old, new):
        stream, layout = numbers(0, 96, 1), Layout(new, 0, 1, split="nodes")
        _, entry = run(stream, DataLoader, Layout(old, 0, 1, split="nodes"), batches=1)
        _, entry = run(stream, DataLoader, layout, entry, batches=1)
        assert max(len(each["origin"]["readers"]) for each in entry["positions"].values()) == 2
        return len(pickle.dumps(entry))

    assert size(16, 12) < 4.2 * size(4, 3)
