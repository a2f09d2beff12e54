"""Resumes after `fit` has returned: to finish a stopped epoch, or to train on other data."""

import contextlib
import random

import datasets
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
)
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from support.inspection import inspect
from support.lightning_rows import ALL, LOADERS, Recording, fit, rows_as_a_tensor, stream_of_all
from support.patches import switched

either_way = pytest.mark.usefixtures("_either_way")
pytestmark = pytest.mark.filterwarnings("ignore:.*dirpath has changed", "ignore:.*is not empty")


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


@pytest.mark.parametrize("saves_after_fit", [False, True])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_job_that_is_stopped_again_and_again_has_each_row_in_each_epoch(kind, saves_after_fit):
    rows, resume = [], None
    for job, limit in enumerate([-1, -1, -1, 17, 24]):  # An epoch has 12 steps.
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
        assert inspect(resume)["verdict"] in ("exact", "unproven")[: 1 + (job >= 2)]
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


def fit_and_save(model, resume=None, callbacks=(), **options):
    """Leave the checkpoint of the last epoch's end in `model.saved`."""
    saving = ModelCheckpoint("stages", save_on_train_epoch_end=True)
    options |= {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[*callbacks, saving], **options)
    trainer.fit(model, ckpt_path=resume)
    model.saved = saving.best_model_path
    return model


@pytest.mark.parametrize("saves_after_fit", [False, True])
@pytest.mark.parametrize(("stops", "max_steps"), [((1,), -1), ((), 1)], ids=["stop", "max_steps"])
def test_the_rest_of_an_epoch_has_the_hooks_of_its_start(stops, max_steps, saves_after_fit):
    def job(resume, *stops, **options):
        schedule = [GradientAccumulationScheduler({0: 4})]
        return fit_and_save(stopping(DataLoader(ALL, 2), *stops), resume, schedule, **options)

    first = job(None, *stops, max_epochs=2, max_steps=max_steps)
    if saves_after_fit:
        first.trainer.save_checkpoint(first.saved)
    rest = job(first.saved, max_epochs=2, max_steps=-1 if stops else 6)
    assert (first.rows + rest.rows, rest.global_step) == (ALL * 2, 6)


def test_the_end_of_a_stopped_epoch_has_its_metrics_and_steps_its_schedulers_once():
    class Scoring(Stops):
        stops = (10,)  # After the epoch's last validation.

        def val_dataloader(self):
            return DataLoader([0])

        def validation_step(self, batch):
            self.log("score", 1.0)

        def configure_optimizers(self):
            optimizer, kinds = super().configure_optimizers(), torch.optim.lr_scheduler
            self.halving = kinds.StepLR(optimizer, 1, 0.5)
            plateau = {"scheduler": kinds.ReduceLROnPlateau(optimizer), "monitor": "score"}
            return [optimizer], [self.halving, plateau]

    def job(resume=None):
        watching = [EarlyStopping("score", patience=9, check_on_train_epoch_end=True)]
        model = Scoring(DataLoader(ALL, 2))
        return fit_and_save(model, resume, watching, max_epochs=3, val_check_interval=5)

    rest = job(job().saved)
    assert (rest.rows, rest.halving.last_epoch) == (ALL[20:] + ALL * 2, 3)


class Estimating(Recording):
    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


early_or_not = pytest.mark.parametrize("base", [Recording, Estimating])


@pytest.mark.parametrize("kind", LOADERS)
def test_a_stopped_epoch_is_finished_after_an_early_setup(kind):
    first = fit_and_save(stopping(LOADERS[kind](), 4), max_epochs=2)
    rest = fit_and_save(Estimating(LOADERS[kind]()), first.saved, max_epochs=2)
    assert sorted(first.rows + rest.rows[:16]) == sorted(rest.rows[16:]) == ALL


def test_the_steps_that_remain_with_another_batch_size():
    first = fit_and_save(stopping(DataLoader(ALL, 2), 4), max_epochs=2)
    rest = fit_and_save(Estimating(DataLoader(ALL, 4)), first.saved, max_epochs=2)
    assert (first.rows + rest.rows, rest.estimate) == (ALL * 2, rest.global_step)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize(("epochs", "stops"), [(1, ()), (2, ()), (3, ()), (5, (4,)), (5, (7,))])
def test_a_job_that_reloads_gets_the_data_of_each_epoch(epochs, stops, every, kind):
    class Reloading(Stops):
        def train_dataloader(self):
            return kind([100 * self.current_epoch + row for row in range(6)], 2)

    def job(epochs, stops=(), resume=None):
        model = Reloading(None)
        model.stops = stops
        options = {"max_epochs": epochs, "reload_dataloaders_every_n_epochs": every}
        return fit_and_save(model, resume, **options)

    first = job(epochs, stops)
    assert first.rows + job(5, resume=first.saved).rows == job(5).rows


EVERY_EPOCH = {"reload_dataloaders_every_n_epochs": 1}


@either_way
def test_a_finished_job_is_not_asked_for_more_data():
    class OneFileAnEpoch(Recording):
        def train_dataloader(self):
            return DataLoader([[0], [1]][self.current_epoch])

    first = fit_and_save(OneFileAnEpoch(None), max_epochs=2, **EVERY_EPOCH)
    assert not fit(OneFileAnEpoch(None), first.saved, max_epochs=2, **EVERY_EPOCH).rows


@either_way
def test_a_next_stage_reloads_at_its_own_pace():
    class Second(Recording):
        def train_dataloader(self):
            return DataLoader([(self.current_epoch - 3) // 2])

    fit(Recording(DataLoader([9])), max_epochs=3).trainer.save_checkpoint("first.ckpt")
    second = fit(Second(None), "first.ckpt", max_epochs=7, reload_dataloaders_every_n_epochs=2)
    assert second.rows == [0, 0, 1, 1]


@either_way
@early_or_not
@pytest.mark.parametrize("epochs", [1, 2])
def test_a_reload_comes_after_the_hook_that_picks_the_rows(epochs, base):
    class Mining(base):
        def on_train_start(self):
            self.loader = DataLoader([10 * self.global_step])

        on_train_epoch_end = on_train_start

    first = fit_and_save(Mining(DataLoader([0])), max_epochs=epochs, **EVERY_EPOCH)
    rest = fit(Mining(DataLoader([0])), first.saved, max_epochs=4, **EVERY_EPOCH)
    assert first.rows + rest.rows == [0, 10, 20, 30]


@pytest.mark.parametrize("saves_after_fit", [False, True])
def test_a_loader_that_is_made_anew_keeps_its_own_seed(saves_after_fit):
    class Seeding(Recording):
        def train_dataloader(self):
            generator = torch.Generator().manual_seed(self.current_epoch)
            return StatefulDataLoader(ALL, 2, shuffle=True, generator=generator)

    first = fit_and_save(Seeding(None), max_epochs=2, **EVERY_EPOCH)
    if saves_after_fit:
        first.trainer.save_checkpoint(first.saved)
    rest = fit(Seeding(None), first.saved, max_epochs=4, **EVERY_EPOCH)
    assert first.rows + rest.rows == fit(Seeding(None), max_epochs=4, **EVERY_EPOCH).rows


class Cursor(IterableDataset):
    """Goes on where it was, and turns its rows by the epoch."""

    at = epoch = 0

    def __iter__(self):
        rows = ALL[self.epoch :] + ALL[: self.epoch]
        while self.at < len(rows):
            self.at += 1
            yield rows[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@early_or_not
@pytest.mark.parametrize(("workers", "saves"), [(0, False), (0, True), (1, True)])
def test_no_pass_is_begun_before_the_hooks_of_the_next_epoch(workers, saves, base):
    class Turning(base):
        def on_train_epoch_start(self):
            if saves:
                self.trainer.save_checkpoint("start.ckpt")
            self.loader.dataset.epoch = self.current_epoch

    def job(resume, epochs):
        model = Turning(StatefulDataLoader(Cursor(), 2, num_workers=workers))
        return fit_and_save(model, resume, max_epochs=epochs)

    assert job(job(None, 1).saved, 2).rows == [*ALL[1:], 0]
    assert not saves or job("start.ckpt", 2).rows == [*ALL[1:], 0]


@early_or_not
def test_persistent_workers_lose_nothing_to_the_pass_that_is_dropped(base):
    def job(resume, epochs):
        loader = StatefulDataLoader(Cursor(), 2, num_workers=1, persistent_workers=True)
        return fit_and_save(base(loader), resume, max_epochs=epochs)

    assert job(job(None, 1).saved, 3).rows == ALL * 2


class Validating:
    validations = 0

    def val_dataloader(self):
        return DataLoader([0])

    def validation_step(self, batch):
        self.validations += 1


@either_way
@early_or_not
def test_a_sampler_that_learns_its_length_in_the_pass_has_its_validations(base):
    class Packing:
        length = 4  # An upper bound.

        def __len__(self):
            return self.length

        def __iter__(self):
            self.length = 3
            return iter([[0], [1], [2]])

    def job(resume, epochs):
        model = type("Job", (Validating, base), {})(DataLoader(ALL, batch_sampler=Packing()))
        return fit_and_save(model, resume, max_epochs=epochs)

    assert job(job(None, 1).saved, 3).validations == 2


@pytest.mark.parametrize("rows", [ALL, Cursor()], ids=["table", "stream"])
def test_a_next_stage_may_count_its_epochs_from_zero(rows):
    class Counting(Validating, Recording):
        def on_train_start(self):
            self.trainer.fit_loop.epoch_progress.reset()

    first = fit_and_save(Recording(StatefulDataLoader(rows, 2)), max_epochs=1)
    second = fit_and_save(Counting(StatefulDataLoader(rows, 2)), first.saved, max_epochs=2)
    assert (second.rows, second.validations) == (ALL * 2, 2)


@either_way
def test_a_stream_that_does_not_know_its_shards_is_saved():
    class Source(datasets.iterable_dataset._BaseExamplesIterable):
        def __iter__(self):
            return ((row, {"i": row}) for row in ALL)

        def _init_state_dict(self):
            return {}

    loader = DataLoader(datasets.IterableDataset(Source()), 2, collate_fn=rows_as_a_tensor)
    assert fit_and_save(Recording(loader), max_epochs=1).rows == ALL


@early_or_not
def test_a_job_that_restores_its_own_random_state_has_its_order(base):
    class Shuffling(IterableDataset):
        def __iter__(self):
            return iter(random.sample(ALL, len(ALL)))

    class Restoring(base):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["random"] = random.getstate()

        def on_load_checkpoint(self, checkpoint):
            random.setstate(checkpoint["random"])

    def job(resume, epochs):
        random.seed(0)
        return fit_and_save(
            Restoring(StatefulDataLoader(Shuffling(), 2)), resume, max_epochs=epochs
        )

    first = job(None, 1)
    assert first.rows + job(first.saved, 3).rows == job(None, 3).rows


@pytest.mark.parametrize("off", [[], ["all"]], ids=["saved with shimkit", "without"])
def test_a_stream_of_another_class_inherits_no_position(off):
    with switched(off=off):
        first = fit_and_save(Recording(LOADERS["stateful"]()), max_epochs=1, limit_train_batches=3)
    assert fit(Recording(StatefulDataLoader(Cursor(), 2)), first.saved, max_epochs=2).rows == ALL


class Batches:
    def __iter__(self):
        return iter(torch.arange(100, 106).split(2))


@either_way
def test_a_loader_stays_in_step_with_an_iterable_that_starts_over():
    class Labels:
        def __iter__(self):
            return iter(torch.tensor(ALL).split(2))

    class Paired(Recording):
        def training_step(self, batch):
            return super().training_step(batch["inputs"] - batch["labels"])

    for resume in (None, "saved.ckpt"):
        model = fit(Paired({"inputs": DataLoader(ALL, 2), "labels": Labels()}), resume)
        assert set(model.rows) == {0}


FIRST_STAGES = {
    "plain": LOADERS["table"],
    "shuffled": lambda: StatefulDataLoader(ALL, 2, shuffle=True),
    "stream": LOADERS["stateful"],
}
NEXT_STAGES = [
    Batches,
    lambda: DataLoader(range(100, 106), 2, shuffle=True),
    lambda: StatefulDataLoader(range(100, 106), 2),
    lambda: StatefulDataLoader(range(100, 106), 2, shuffle=True),
    lambda: StatefulDataLoader(range(100, 124), 2),
    lambda: StatefulDataLoader(stream_of_all().shuffle(0), 2, collate_fn=rows_as_a_tensor),
]


@either_way
@pytest.mark.parametrize("first", FIRST_STAGES)
@pytest.mark.parametrize("end", ["epoch", "epoch without shimkit", "max_steps", "stop"])
def test_a_next_stage_on_other_data_has_whole_epochs(end, first):
    model = stopping(FIRST_STAGES[first](), 5 if end == "stop" else None)
    with switched(off=["all"]) if "without" in end else contextlib.nullcontext():
        fit_and_save(model, max_epochs=1, max_steps=5 if end == "max_steps" else -1)
    for loader in NEXT_STAGES:
        rows = [row for batch in loader() for row in batch.tolist()]
        assert sorted(fit(Recording(loader()), model.saved, max_epochs=3).rows) == sorted(rows * 2)
