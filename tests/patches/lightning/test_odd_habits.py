"""Jobs with odd but valid habits. Those that are right without shimkit also run without."""

import dataclasses
import queue
import types

import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.utils.data import DataLoader, IterableDataset

import shimkit
from support import habits
from support.lightning_rows import ALL, LOADERS, Recording, fit, rows_as_a_tensor, stream_of_all
from support.patches import switched
from support.resume import Job, on_ranks

either_way = pytest.mark.usefixtures("_either_way")


def around_a_resume(first, second, kind=Recording, **options):
    """Return the rows of four steps and of the resumed job, and those of the uninterrupted one."""
    whole = fit(kind(first), **options).rows
    return whole[:8] + fit(kind(second), "saved.ckpt", **options).rows, whole


@either_way
def test_a_save_does_not_set_the_sampler_running():
    assert sorted(fit(Recording(DataLoader(ALL, batch_sampler=habits.CountsItself()))).rows) == ALL


def test_a_stream_that_seeds_itself():
    rows, whole = around_a_resume(*(DataLoader(habits.RandomOffsets(7), 2) for _ in "12"))
    assert rows == whole


@pytest.mark.parametrize("workers", [0, 1])
def test_later_epochs_keep_their_orders_if_the_model_draws_nothing(workers):
    loaders = (DataLoader(ALL, 2, shuffle=True, num_workers=workers) for _ in "12")
    rows, whole = around_a_resume(*loaders, max_epochs=3)
    assert rows == whole


@either_way
def test_an_accumulation_that_a_callback_changes_keeps_the_schedule():
    class Scheduled(Recording):
        def configure_optimizers(self):
            self.total = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    def total(resume):
        callbacks = [GradientAccumulationScheduler({0: 4, 1: 2})]
        return fit(Scheduled(DataLoader(ALL, 2)), resume, max_epochs=3, callbacks=callbacks).total

    assert total(None) == total("saved.ckpt")


class Mix:
    def __init__(self):
        self.generator, self.drawn = torch.Generator().manual_seed(0), 0

    def __iter__(self):
        while self.drawn < 24:
            self.drawn += 1
            yield int(torch.randint(1000, (), generator=self.generator))

    def __len__(self):
        return 24


@either_way
def test_a_sampler_whose_generator_and_count_the_job_puts_back():
    class Restoring(Recording):
        def on_save_checkpoint(self, saved):
            saved["mix"] = self.loader.sampler.generator.get_state(), self.loader.sampler.drawn

        def on_load_checkpoint(self, saved):
            state, self.loader.sampler.drawn = saved["mix"]
            self.loader.sampler.generator.set_state(state)

    loaders = (DataLoader(range(1000), 2, sampler=Mix()) for _ in "12")
    rows, whole = around_a_resume(*loaders, kind=Restoring)
    assert rows == whole


@either_way
def test_a_job_that_carries_its_rows_over_to_another_batch_size():
    samplers = habits.FromRowsConsumed(0, 2), habits.FromRowsConsumed(8, 4)
    assert around_a_resume(*(DataLoader(ALL, batch_sampler=each) for each in samplers))[0] == ALL


@dataclasses.dataclass
class Graph:
    rows: torch.Tensor


def graphs(rows):
    return {"graph": Graph(torch.tensor(rows)), "count": len(rows)}


class Listed(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("start", [0, 8])
def test_a_batch_is_told_apart_by_what_is_inside_its_objects(start):
    loaders = (DataLoader(Listed(ALL[n:]), 2, collate_fn=graphs) for n in (0, start))
    assert around_a_resume(*loaders)[0] == ALL


class Config:
    def __getattr__(self, name):
        raise KeyError(name)


def test_a_batch_may_refer_to_anything():
    def tangled(rows):
        batch = graphs(rows)
        tree = {"config": Config()}
        tree["children"] = [{"parent": tree}] * 9
        return batch | {"other": types.SimpleNamespace(tree=tree), "config": Config()}

    assert (
        around_a_resume(*(DataLoader(Listed(ALL), 2, collate_fn=tangled) for _ in "12"))[0] == ALL
    )


def test_ranks_with_unlike_batch_sizes():
    def job():
        rank = torch.distributed.get_rank()
        loaders = (DataLoader(ALL[: 24 - 8 * rank], 3 - rank) for _ in "12")
        options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
        whole = fit(Recording(next(loaders)), **options).rows
        assert fit(Recording(next(loaders)), "saved.ckpt", **options).rows == whole[12 - 4 * rank :]

    assert on_ranks(Job(ranks=2), job)[1] == []


class Counting:
    def __init__(self):
        self.cache_misses = 0

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.cache_misses += 1
        return index


def test_a_counter_in_a_dataset_is_no_sign_of_other_data():
    rows, whole = around_a_resume(*(DataLoader(Counting(), 2, shuffle=True) for _ in "12"))
    assert rows == whole


class Feed(IterableDataset):
    def __init__(self, rows):
        self.waiting = queue.Queue()
        self.waiting.queue.extend(rows)

    def __iter__(self):
        while not self.waiting.empty():
            yield self.waiting.get()


@either_way
def test_no_trial_takes_rows_from_a_queue():
    assert around_a_resume(DataLoader(Feed(ALL), 2), DataLoader(Feed(ALL[8:]), 4))[0] == ALL


@pytest.mark.parametrize("data", [ALL, Listed(ALL)], ids=["table", "stream"])
def test_a_hook_that_reads_the_loader_gets_every_row(data):
    class Measuring(Recording):
        def on_train_start(self):
            assert [row for batch in self.loader for row in batch.tolist()] == ALL

    assert around_a_resume(DataLoader(data, 2), DataLoader(data, 2), kind=Measuring)[0] == ALL


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffle_without_a_seed_under_a_plain_loader(workers):
    def loader():
        stream = stream_of_all().shuffle(buffer_size=8)
        return DataLoader(stream, 2, collate_fn=rows_as_a_tensor, num_workers=workers)

    resumed, whole = around_a_resume(loader(), loader())
    assert resumed == whole


def test_a_batch_that_was_lost_before_shimkit_stops_a_strict_job(monkeypatch):
    with switched(off=["all"]):
        fit(Recording(LOADERS["stateful"]()))
    with pytest.warns(shimkit.ShimkitWarning, match="loses that batch"):
        assert fit(Recording(LOADERS["stateful"]()), "saved.ckpt").rows == ALL[10:]
    monkeypatch.setenv("SHIMKIT_STRICT", "1")
    with pytest.raises(shimkit.ShimkitWarning, match="lightning-resume-position"):
        fit(Recording(LOADERS["stateful"]()), "saved.ckpt")


def test_a_finished_job_has_no_batch_to_lose(monkeypatch):
    with switched(off=["all"]):
        fit(Recording(LOADERS["stateful"]()), max_steps=4)
    monkeypatch.setenv("SHIMKIT_STRICT", "1")
    assert fit(Recording(LOADERS["stateful"]()), "saved.ckpt", max_steps=4).rows == []
