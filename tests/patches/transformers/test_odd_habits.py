"""Jobs with odd but valid habits. Those that are right without shimkit also run without."""

import json
import random

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import Trainer

from support import habits
from support.inspection import inspect
from support.patches import switched
from support.resume import Job, Launch, start
from support.resume_transformers import train

either_way = pytest.mark.usefixtures("_either_way")


def table(stop, first=0):
    return [{"row": row} for row in range(first, stop)]


def rows_of(launch, data, batch_size=2, accumulation=1, **options):
    job = Job("table", batch_size=batch_size, accumulation=accumulation)
    options = {"max_steps": -1, "num_train_epochs": 1} | options
    (trace,), _ = start(lambda *each: train(*each, data=data, **options), job, launch)
    return [row for _, rows in trace.batches for row in rows]


@either_way
def test_a_save_does_not_set_the_sampler_running(tmp_path):
    class Budgeted(Trainer):
        def get_train_dataloader(self):
            loader = DataLoader(self.train_dataset, batch_sampler=habits.CountsItself())
            return self.accelerator.prepare(loader)

    rows = rows_of(Launch(tmp_path, save_at=(4, 8)), table(24), kind=Budgeted)
    assert sorted(rows) == list(range(24))


@either_way
def test_a_random_stream_does_not_start_over(tmp_path):
    first, data = Launch(tmp_path, save_at=(4,)), habits.RandomOffsets(row=lambda n: {"row": n})
    whole = rows_of(first, data, max_steps=8)
    rest = rows_of(Launch(tmp_path, first.path(4)), data, max_steps=8)
    assert rest[:2] == whole[8:10]
    assert not set(rest) & set(whole[:8])


class LengthGroupedSampler:
    """The job's own, with the name of upstream's. It sorts the rows of a whole step."""

    def __init__(self, batch_size, world_size):
        self.batch_size, self.world_size = batch_size, world_size

    def __len__(self):
        return 48

    def __iter__(self):
        order, size = torch.randperm(48).tolist(), self.batch_size * self.world_size
        return (row for at in range(0, 48, size) for row in sorted(order[at : at + size]))


@either_way
def test_a_sampler_with_the_name_of_upstreams(tmp_path):
    class Grouping(Trainer):
        def _get_train_sampler(self, *args):
            sizes = self.args.train_batch_size, self.args.gradient_accumulation_steps
            return LengthGroupedSampler(*sizes)

    first = Launch(tmp_path, save_at=(3,))
    whole = rows_of(first, table(48), 4, 2, kind=Grouping)
    assert rows_of(Launch(tmp_path, first.path(3)), table(48), 2, 4, kind=Grouping) == whole[24:]


@either_way
def test_a_checkpoint_starts_a_stage_on_other_data(tmp_path):
    rows_of(first := Launch(tmp_path, save_at=(8,)), table(16))
    assert len(rows_of(Launch(tmp_path, first.path(8)), table(260, 100), batch_size=4)) == 128


def test_a_batch_that_shrinks_to_fit_is_shared_out(tmp_path):
    def collate(rows):
        if len(rows) == 8:
            raise RuntimeError("CUDA out of memory.")  # Stands in for a GPU.
        return {"row": torch.tensor([row["row"] for row in rows])}

    first = Launch(tmp_path, save_at=(4,))
    whole = rows_of(first, table(96), 8)
    options = {"collator": collate, "auto_find_batch_size": True}
    rest = rows_of(Launch(tmp_path, first.path(4)), table(96), 8, **options)
    assert sorted(whole[:32] + rest) == list(range(96))


class Repeating:
    """As under GRPO, each step's rows come once for each of its batches."""

    def __init__(self, rows, repeats):
        self.batch_size, self.repeats = rows, repeats

    def __len__(self):
        return 24 * self.repeats

    def __iter__(self):
        steps = (range(at, at + self.batch_size) for at in range(0, 24, self.batch_size))
        return (row for step in steps for _ in range(self.repeats) for row in step)


@either_way
def test_a_sampler_whose_length_follows_the_accumulation(tmp_path):
    class Generating(Trainer):
        def get_train_dataloader(self):
            repeats = self.args.gradient_accumulation_steps
            size = self.args.train_batch_size * repeats
            loader = DataLoader(self.train_dataset, size, sampler=Repeating(size, repeats))
            return self.accelerator.prepare(loader)

    rows_of(first := Launch(tmp_path, save_at=(2,)), table(24), 4, kind=Generating)
    rest = rows_of(Launch(tmp_path, first.path(2)), table(24), 2, 2, kind=Generating)
    assert set(rest) == set(range(8, 24))


def unseeded():
    return datasets.Dataset.from_list(table(24)).to_iterable_dataset(4).shuffle(buffer_size=8)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (Job(batch_size=2), Job(batch_size=2)),
        (Job(batch_size=2, workers=2), Job(batch_size=2, workers=2)),
        (Job(batch_size=1, ranks=2), Job(batch_size=1, ranks=2)),
        (Job(batch_size=1, ranks=2, dispatch=True), Job(batch_size=1, ranks=2, dispatch=True)),
        (Job(batch_size=1, ranks=2), Job(batch_size=2)),
        (Job(batch_size=2), Job(batch_size=1, ranks=2)),
    ],
    ids=str,
)
def test_a_shuffle_without_a_seed(first, then, tmp_path):
    def rows(job, launch):
        traces, said = start(lambda *each: train(*each, data=unseeded(), max_steps=12), job, launch)
        assert said == []
        return [(step, row) for trace in traces for step, rows in trace.batches for row in rows]

    saving = Launch(tmp_path, save_at=(4,))
    before = [row for step, row in rows(first, saving) if step < 4]
    after = [row for _, row in rows(then, Launch(tmp_path, saving.path(4)))]
    assert sorted(before + after) == list(range(24))


@pytest.mark.parametrize(
    "permute",
    [torch.randperm, np.random.permutation, lambda rows: random.sample(range(rows), rows)],
    ids=["torch", "numpy", "random"],
)
def test_a_stream_that_draws_its_order_as_the_iterator_is_made(permute, tmp_path):
    class Permuted(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([{"row": int(row)} for row in permute(24)])

    first = Launch(tmp_path, save_at=(16,))
    whole = rows_of(first, Permuted(), max_steps=30)
    assert rows_of(Launch(tmp_path, first.path(16)), Permuted(), max_steps=30) == whole[32:]


@pytest.mark.parametrize(
    ("batch_size", "accumulation", "warns"),
    [(4, 1, False), (2, 2, False), (8, 1, True), (4, 2, True), (2, 1, True)],
)
def test_steps_of_another_size_after_a_save_without_shimkit(
    batch_size, accumulation, warns, tmp_path
):
    def run(job, launch):
        options = {"data": table(45), "max_steps": -1, "num_train_epochs": 1}
        (trace,), said = start(lambda *each: train(*each, **options), job, launch)
        return [row for _, rows in trace.batches for row in rows], said

    first = Launch(tmp_path, save_at=(4,))
    with switched(off=["all"]):
        whole, _ = run(Job("table", batch_size=4), first)
    state = first.path(4) / "trainer_state.json"  # Or transformers 4 puts the batch size back.
    state.write_text(json.dumps(json.loads(state.read_text()) | {"train_batch_size": batch_size}))
    then = Job("table", batch_size=batch_size, accumulation=accumulation)
    rest, said = run(then, Launch(tmp_path, first.path(4)))
    assert (rest[0] != whole[16], bool(said)) == (warns, warns)
    assert all("transformers-replay" in each for each in said)


def test_inspect_heeds_ignore_data_skip(tmp_path):
    first = Launch(tmp_path, save_at=(4,))
    whole = rows_of(first, table(24), ignore_data_skip=True)
    record = inspect(first.path(4))
    assert (record["verdict"], "starts over unless" in record["said"]) == ("unproven", True)
    assert rows_of(Launch(tmp_path, first.path(4)), table(24), ignore_data_skip=True)[0] == whole[0]
