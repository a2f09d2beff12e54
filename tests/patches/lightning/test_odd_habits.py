"""Jobs with odd but valid habits. Those that are right without shimkit also run without."""

import dataclasses
import queue
import random
import types

import datasets
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import shimkit
from support import habits
from support.inspection import inspect
from support.patches import switched
from support.resume import Job, on_ranks

ALL = list(range(24))


either_way = pytest.mark.usefixtures("_either_way")


class Recording(lightning.LightningModule):
    def __init__(self, loader):
        super().__init__()
        self.weight, self.rows, self.loader = torch.nn.Parameter(torch.ones(())), [], loader

    def train_dataloader(self):
        return self.loader

    def training_step(self, batch):
        self.rows += (batch["graph"].rows if isinstance(batch, dict) else batch).tolist()
        return self.weight**2

    def on_train_batch_end(self, *args):
        if self.global_step == 4 and not self.trainer.ckpt_path:
            self.trainer.save_checkpoint("saved.ckpt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(model, resume=None, **options):
    random.seed(0)
    torch.manual_seed(0)
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, **{"max_epochs": 1} | options)
    trainer.fit(model, ckpt_path=resume)
    return model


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


def test_a_stopped_epoch_is_finished_on_its_own_data():
    class Reloading(Recording):
        def train_dataloader(self):
            return DataLoader(ALL[6 * self.current_epoch :][:6], 2)

    options = {"max_epochs": None, "reload_dataloaders_every_n_epochs": 1}
    first = fit(Reloading(None), max_steps=4, **options)
    first.trainer.save_checkpoint("saved.ckpt")
    assert first.rows + fit(Reloading(None), "saved.ckpt", max_steps=12, **options).rows == ALL


class Stops(Recording):
    """As max_time does, or a callback that has heard of a pre-emption."""

    def on_train_batch_end(self, *args):
        self.trainer.should_stop = self.global_step in self.stops


def stopping(loader, *stops):
    model = Stops(loader)
    model.stops = stops
    return model


def stream_of_all():
    return datasets.Dataset.from_dict({"i": ALL}).to_iterable_dataset(2)


def rows_as_a_tensor(rows):
    return torch.tensor([row["i"] for row in rows])


LOADERS = {
    "table": lambda: DataLoader(ALL, 2, shuffle=True),
    "stream": lambda: DataLoader(stream_of_all(), 2, collate_fn=rows_as_a_tensor),
    "stateful": lambda: StatefulDataLoader(stream_of_all(), 2, collate_fn=rows_as_a_tensor),
}


@pytest.mark.parametrize("saves_after_fit", [False, True])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_job_that_is_stopped_again_and_again_has_each_row_in_each_epoch(kind, saves_after_fit):
    rows, resume = [], None
    for job, limit in enumerate([-1, -1, -1, 17, -1]):  # An epoch has 12 steps.
        model = stopping(LOADERS[kind](), 3, 7, 12)
        saving = ModelCheckpoint(f"job-{job}")
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            max_steps=limit,
            callbacks=[saving],
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, ckpt_path=resume)
        rows, resume = rows + model.rows, saving.best_model_path
        if saves_after_fit:
            trainer.save_checkpoint(resume)
        assert inspect(resume)["verdict"] in ("exact", "unproven")[: 1 + (job in (2, 4))]
    assert sorted(rows[:24]) == sorted(rows[24:]) == ALL


@either_way
def test_an_epoch_that_the_job_ends_on_purpose_stays_ended():
    class Skips(Recording):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if self.current_epoch == 0 and batch_idx == 5 else None

        def on_train_epoch_end(self):
            self.trainer.should_stop = True  # As early stopping does.
            self.trainer.save_checkpoint("ended.ckpt")

    fit(Skips(DataLoader(ALL, 2)), max_epochs=2)
    assert fit(Skips(DataLoader(ALL, 2)), "ended.ckpt", max_epochs=2).rows == ALL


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
