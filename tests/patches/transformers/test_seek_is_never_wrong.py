"""With `exact-resume`, `Trainer` trains on what it would without, resumed or not."""

import itertools
import random

import pytest
import torch
import transformers

import shimkit
from support.patches import switched
from support.resume import ROWS, Job, Launch, Stateful, dataset, on_ranks
from support.resume_transformers import train

JOB = Job("plain", batch_size=1, max_steps=54)
STEP = 48


@pytest.fixture(autouse=True)
def _exact_resume():
    shimkit.enable("exact-resume")


def deduplicated():
    seen = set()

    def is_new(row):
        return row["row"] % 70 not in seen and not seen.add(row["row"] % 70)

    return {"data": dataset(JOB).map(lambda row: {"row": row["row"] * 37 % 140}).filter(is_new)}


def packed():
    rest = []

    def pack(rows):
        rest.extend(rows["row"] * 3)
        packs = [sum(rest.pop(0) for _ in range(4)) for _ in range(len(rest) // 4)]
        return {"row": packs}

    return {"data": dataset(JOB).map(pack, batched=True, batch_size=3)}


def random_map():
    return {"data": dataset(JOB).map(lambda row: {"row": row["row"] + random.randrange(9)})}


def seeded_collator():
    generator = torch.Generator().manual_seed(1)

    def collate(rows):
        noise = torch.randint(9, (), generator=generator)
        return {"row": torch.tensor([row["row"] for row in rows]) + noise}

    return {"collator": collate}


def random_collator():
    return {"collator": lambda rows: {"row": torch.tensor([rows[0]["row"]]) + torch.randint(9, ())}}


@pytest.mark.parametrize(
    ("parts", "workers"),
    [
        (deduplicated, 0),
        (packed, 0),
        (packed, 2),
        (seeded_collator, 0),
        (random_collator, 2),
        (random_map, 2),
    ],
)
def test_state_outside_the_state_dict_is_not_lost(parts, workers, tmp_path):
    job, launch = JOB.but(workers=workers), Launch(tmp_path, save_at=(STEP,))

    def both():
        whole = train(job, launch, **parts())
        rest = train(job, Launch(tmp_path / "rest", launch.path(STEP)), **parts())
        assert rest.batches == whole.since(STEP)

    said = on_ranks(job, both)[1]
    seeks = parts in (random_collator, random_map)
    assert [("keeps a state of its own" in each) for each in said] == ([] if seeks else [True])


class HoldsAFile(Stateful):
    def state_dict(self):
        return {"file": open(__file__)}


class HoldsTensors(Stateful):
    def state_dict(self):
        return {"done": self.done, "tensors": [torch.zeros(1) for _ in range(3000)]}


class HoldsASparseTensor(Stateful):
    def state_dict(self):
        return {"done": self.done, "sparse": torch.eye(2).to_sparse()}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("kind", [HoldsAFile, HoldsTensors, HoldsASparseTensor])
def test_an_uninterrupted_job_does_not_notice(kind, tmp_path):
    job = JOB.but(workers=1, max_steps=40)

    def fit():
        return train(job, Launch(tmp_path, save_at=(36,)), data=kind())

    with switched(off=["all"]):
        without, _ = on_ranks(job, fit)
    assert on_ranks(job, fit) == (without, [])


def test_a_callback_may_raise_the_batch_size(tmp_path):
    class Raising(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, train_dataloader, **kwargs):
            train_dataloader.batch_sampler.batch_size = 24

    job = JOB.but(batch_size=12, max_steps=10)
    (trace,), _ = on_ranks(job, lambda: train(job, Launch(tmp_path), callbacks=[Raising()]))
    assert [len(rows) for _, rows in trace.batches] == [12] * 8 + [24] * 2


@pytest.mark.parametrize(("only_model", "most"), [(False, 1), (True, 0)])
def test_a_large_state_is_seldom_taken(only_model, most, tmp_path):
    calls = itertools.count()

    class Large(Stateful):
        def state_dict(self):
            next(calls)
            return {"done": self.done, "large": bytes(4 << 20)}

    def fit():
        job = JOB.but(max_steps=ROWS)
        train(job, Launch(tmp_path, save_at=(90,)), data=Large(), save_only_model=only_model)
        return next(calls)

    assert on_ranks(JOB, fit)[0][0] <= most
    assert bool(list(tmp_path.rglob("shimkit_position*"))) != only_model


class Counting(Stateful):
    def __iter__(self):
        for row in super().__iter__():
            Counting.read += 1
            yield row


def test_it_seeks_with_fewer_shards_than_ranks(tmp_path):
    job, launch = Job(ranks=2, batch_size=1, max_steps=46), Launch(tmp_path, save_at=(44,))

    def both():
        Counting.read = 0
        whole = train(job, launch, data=Counting())
        Counting.read = 0
        rest = train(job, Launch(tmp_path / "rest", launch.path(44)), data=Counting())
        assert rest.batches == whole.since(44)
        return Counting.read

    reads, said = on_ranks(job, both)
    assert (max(reads) < 88, said) == (True, [])
