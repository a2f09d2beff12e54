"""Each check passes on a sound pipeline, and fails with the right numbers on a faulty one."""

import dataclasses
import datetime
import enum
import itertools
import os
import random
import re

import datasets
import numpy as np
import pandas
import PIL.Image
import pyarrow
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from datasets.distributed import split_dataset_by_node
from torchdata.stateful_dataloader import StatefulDataLoader

import shimkit
from shimkit._verify.digests import digest
from support.patches import state_of

CHECKS = ["repeatable", "resume", "overlap", "complete", "balance"]


def table(values=range(40), shards=4):
    return datasets.Dataset.from_dict({"x": list(values)}).to_iterable_dataset(num_shards=shards)


class Numbers:
    """A stream of the user's own."""

    def __init__(self, values, remembers=lambda position: position):
        self.values, self.remembers, self.position = values, remembers, 0

    def __iter__(self):
        while self.position < len(self.values):
            self.position += 1
            yield self.values[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.remembers(self.position)}

    def load_state_dict(self, state):
        self.position = state["position"]


def results(report):
    assert [check.check for check in report.checks] in (CHECKS, [*CHECKS, "rescale"])
    return {check.check: check.ok for check in report.checks}


def failures(report):
    return {check.check: check.detail for check in report.checks if check.ok is False}


def padded(rows):
    return torch.nn.utils.rnn.pad_sequence([torch.ones(row["x"] + 1) for row in rows])


def sampled(rows, **options):
    def build(rank, size):
        sampler = torch.utils.data.DistributedSampler(range(rows), size, rank)
        return StatefulDataLoader(list(range(rows)), 8, sampler=sampler, **options)

    return build


def prepared(rank, size):
    loader = torch.utils.data.DataLoader(table(range(64)), batch_size=8)
    options = {"use_stateful_dataloader": True, "dispatch_batches": False}
    return prepare_data_loader(loader, num_processes=size, process_index=rank, **options)


class Wrapper:
    def __init__(self, loader, change):
        self.loader, self.change = loader, change

    def __iter__(self):
        return map(self.change, self.loader)

    def __getattr__(self, name):
        return getattr(vars(self).get("loader"), name)


SHARED = table()
SOUND = {
    "split for us": (table, {"ranks": 2, "workers": 2, "batch_size": 3}),
    "one object": (lambda: SHARED, {}),
    "a new loader over one dataset": (lambda: StatefulDataLoader(SHARED, 2), {}),
    "a DistributedSampler": (sampled(64), {"ranks": 2}),
    "accelerate's loader": (prepared, {"ranks": 2}),
    "a wrapper": (
        lambda rank, size: Wrapper(sampled(64)(rank, size), lambda batch: batch),
        {"ranks": 2},
    ),
    "defaults": (lambda rank=0, world_size=1: Numbers(range(rank, 40, world_size)), {"ranks": 4}),
    "true duplicates": (lambda: table([1, 2] * 20), {"ranks": 2}),
    "NaN": (lambda: table([float("nan"), 1.0] * 20).with_format("torch"), {"ranks": 2}),
    "a loader that pads": (
        lambda rank, size: StatefulDataLoader(
            split_dataset_by_node(table(), rank, size), 3, num_workers=2, collate_fn=padded
        ),
        {"ranks": 2},
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_pipeline_passes(name):
    build, options = SOUND[name]
    report = shimkit.verify(build, **options)
    assert report.ok is True, report
    assert str(report).endswith(f"{len(report.checks)} passed, 0 failed, 0 unproven")
    assert "in two epochs" in report.checks[1].detail
    assert len(list(SHARED)) == 40


def test_ranks_that_ignore_their_rank():
    report = shimkit.verify(lambda rank, world_size: table(), ranks=2)
    assert report.ok is False
    assert list(failures(report)) == ["overlap"]
    assert "ranks 0 and 1 share 40 of 40 rows. Split the stream" in failures(report)["overlap"]


def test_workers_that_ignore_their_share():
    class Unsharded(Numbers, torch.utils.data.IterableDataset):
        pass

    for build, workers in [
        (lambda: Unsharded(range(10)), 2),
        (lambda: StatefulDataLoader(Unsharded(range(10)), num_workers=2), 0),
    ]:
        detail = failures(shimkit.verify(build, workers=workers))["overlap"]
        assert "workers 0 and 1 of rank 0 share 10 of 10 rows" in detail


def test_a_stream_that_is_split_twice():
    report = shimkit.verify(lambda rank, size: Numbers(range(40)[rank::size][rank::size]), ranks=2)
    assert list(failures(report)) == ["complete"]
    assert failures(report)["complete"].startswith("20 of 40 rows reach no rank.")


def test_uneven_and_empty_ranks():
    uneven = shimkit.verify(
        lambda: table(shards=4).filter(lambda row: row["x"] >= 6), 2, batch_size=2
    )
    assert list(failures(uneven)) == ["balance"]
    assert "rank 0 has 7 batches, and rank 1 has 10" in failures(uneven)["balance"]
    assert ["0", "7", "14"] in [line.split() for line in str(uneven).splitlines()]
    empty = shimkit.verify(lambda rank, size: Numbers(range(0 if rank else 8)), ranks=2)
    assert "rank 1 has 0 batches" in failures(empty)["balance"]
    nothing = shimkit.verify(lambda: Numbers([]))
    assert results(nothing) == dict.fromkeys(CHECKS) | {"balance": False}


def test_an_unseeded_shuffle():
    rng = random.Random(0)
    report = shimkit.verify(lambda: Numbers(rng.sample(range(40), 40)))
    assert list(failures(report)) == ["repeatable", "resume"]
    assert "fixed seed" in failures(report)["repeatable"]


@pytest.mark.parametrize(
    ("remembers", "says"),
    [
        (lambda position: 0, "a resume starts over"),
        (lambda position: position + 3, "each resume loses about 3 rows"),
        (lambda position: position - 2, "each resume repeats about 2 rows"),
        (lambda position: "lost", f"'str' and 'int' at {__file__}:"),
    ],
)
def test_a_state_that_is_wrong(remembers, says):
    report = shimkit.verify(lambda: Numbers(range(40), remembers))
    assert list(failures(report)) == ["resume"]
    assert says in failures(report)["resume"]


def test_a_state_that_is_wrong_only_after_a_resume():
    class CountsFromTheLoad(Numbers):
        loaded = 0

        def state_dict(self):
            return {"position": self.position - self.loaded}

        def load_state_dict(self, state):
            self.position = self.loaded = state["position"]

    assert (
        "stopped after batches"
        in failures(shimkit.verify(lambda: CountsFromTheLoad(range(40))))["resume"]
    )


def test_a_state_that_forgets_the_epoch():
    class Reshuffles(Numbers):
        def __iter__(self):
            yield from super().__iter__()
            self.values = self.values[::-1]

    assert "epoch 1" in failures(shimkit.verify(lambda: Reshuffles(range(40))))["resume"]


def test_a_stream_without_a_state():
    assert "has no state_dict()" in failures(shimkit.verify(lambda: range(9)))["resume"]


def test_a_shuffle_resumes_and_the_loss_without_its_patch_is_counted():
    def build():
        return table(range(900)).shuffle(seed=0, buffer_size=100)

    assert shimkit.verify(build).ok
    shimkit.disable("datasets-exact-shuffle")
    report = shimkit.verify(build)
    assert list(failures(report)) == ["resume"]
    assert "each resume loses about 100 rows" in failures(report)["resume"]
    assert state_of("datasets-exact-shuffle") == "disabled"


def test_a_patch_that_the_user_has_switched_off_is_tried():
    async def unchanged(row):
        return row

    shimkit.disable("all")
    report = shimkit.verify(lambda: table().map(unchanged))
    assert "Unsetting SHIMKIT_DISABLE cures this" in failures(report)["resume"]
    assert os.environ["SHIMKIT_DISABLE"] == "all"


def test_a_state_that_cuts_every_later_epoch_short():
    class KeepsItsStart(Numbers):
        start = 0

        def __iter__(self):
            self.position = self.start
            return super().__iter__()

        def load_state_dict(self, state):
            self.start = state["position"]

    detail = failures(shimkit.verify(lambda: KeepsItsStart(range(40))))["resume"]
    assert re.match(r"the epoch after a resumed one has \d+ of 40 rows", detail)


def test_a_wrapper_that_works_on_batches_leaves_the_rows_unproven():
    report = shimkit.verify(lambda rank, size: Wrapper(sampled(64)(rank, size), torch.neg), ranks=2)
    assert results(report) == dict.fromkeys(CHECKS, True) | {"overlap": None, "complete": None}


def test_drop_last_and_a_samplers_padding_are_named():
    dropping = failures(shimkit.verify(sampled(108, drop_last=True), ranks=2))
    assert dropping["complete"].startswith("12 of 108 rows reach no rank. drop_last")
    assert "DistributedSampler repeats" in failures(shimkit.verify(sampled(101), 2))["overlap"]


@pytest.mark.parametrize("times", [3, None])
def test_repeating_does_not_hide_a_forgotten_split(times):
    report = shimkit.verify(lambda rank, size: table().repeat(times), ranks=2, max_rows=240)
    assert "ranks 0 and 1 share 120 of 120 rows" in failures(report)["overlap"]


def test_a_dataset_without_an_iterator_ends_at_its_length():
    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return index * index

    assert shimkit.verify(Squares).checks[3].detail == "all 20 rows are delivered."


def test_an_endless_stream_with_an_empty_rank_does_not_hang():
    def build(rank, size):
        share = split_dataset_by_node(table(shards=2), rank, size)
        return share.filter(lambda row: row["x"] < 20).repeat(None)

    report = shimkit.verify(build, ranks=2, max_rows=60, timeout=3)
    assert failures(report)["balance"].startswith("rank 1 gave no row for 3 s, after 0 batches.")


ENDLESS = range(10**15)


def test_the_budget_leaves_everything_unproven_and_nothing_passed():
    report = shimkit.verify(lambda rank, size: Numbers(ENDLESS[rank::size]), ranks=2, max_rows=200)
    assert results(report) == dict.fromkeys(CHECKS)
    assert report.ok is None
    assert all("budget" in check.detail for check in report.checks)
    assert "100       100  and more\n" in str(report)
    assert str(report).endswith("0 passed, 0 failed, 5 unproven")


def test_a_stream_of_just_the_budget_is_proven():
    assert shimkit.verify(lambda: Numbers(range(50)), max_rows=50).ok is True


def test_failures_within_the_budget_still_show():
    def verify(build):
        return failures(shimkit.verify(build, ranks=2, max_rows=400))

    assert "share 200 of 200" in verify(lambda rank, size: Numbers(ENDLESS))["overlap"]
    short = verify(lambda rank, size: Numbers(range(-9, 0) if rank else ENDLESS))
    assert "rank 1 has 9 batches, and rank 0 has over 200" in short["balance"]
    ahead = verify(lambda rank, size: Numbers(ENDLESS[rank::size], lambda at: at + 5))
    assert "loses about 5 rows" in ahead["resume"]


def test_a_few_shared_rows_may_be_duplicates_beyond_the_budget():
    values = [*range(500), 3, *range(501, 1000)]
    report = shimkit.verify(
        lambda rank, size: Numbers(values[rank * 500 : (rank + 1) * 1000 // size]), 2, max_rows=100
    )
    assert results(report)["overlap"] is None


@dataclasses.dataclass
class Sample:
    value: object


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


def kinds_of_row(number):
    return [
        number,
        str(number),
        bytes([number]),
        [number, float("nan")],
        [[number], []],
        [[], [number]],
        {"b": 0, "a": number},
        {number, "a"},
        np.full((2, 3), number),
        np.full((3, 2), number),
        np.array([{"a": number}, None]),
        torch.full((4,), number, dtype=torch.bfloat16)[::2],
        torch.tensor(number),
        torch.eye(2).mul(number).to_sparse(),
        PIL.Image.new("RGB", (2, 2), number),
        pyarrow.table({"a": [number]}),
        pandas.DataFrame({"a": [number]}, index=[random.random()]),
        datetime.date(2000, 1, number),
        Sample(torch.tensor([number, float("nan")])),
        list(Colour)[number - 1],
    ]


def test_digests_follow_the_contents_alone():
    ones, again, twos = (list(map(digest, kinds_of_row(number))) for number in (1, 1, 2))
    assert ones == again
    assert len({*ones, *twos}) == 2 * len(ones)
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})


@pytest.mark.parametrize(
    ("build", "options", "says"),
    [
        (SHARED, {}, "must be a function"),
        (lambda path: None, {}, r"takes \(path\)"),
        (lambda path, split="train": None, {}, r"takes \(path, split"),
        (lambda: None, {}, "build returned None"),
        (lambda: {"train": SHARED}, {}, "pick one of 'train'"),
        (lambda: Numbers([1]), {"ranks": 2}, r"\(rank, world_size\)"),
        (lambda: Numbers([1]), {"workers": 2}, "workers need a torch or datasets dataset"),
        (lambda: StatefulDataLoader(table(), num_workers=1), {"workers": 2}, "of its own"),
        (lambda: [(each for each in ())], {}, "holds a generator"),
        (lambda rows=(row for row in itertools.count()): rows, {}, "a new stream for each call"),  # noqa: B008
        (table, {"ranks": 0}, "ranks must be a whole number from 1 up"),
        (table, {"ranks": 2, "resume_ranks": 2}, "another number than 2"),
    ],
)
def test_bad_input_names_its_cause(build, options, says):
    with pytest.raises(ValueError, match=says):
        shimkit.verify(build, **options)
