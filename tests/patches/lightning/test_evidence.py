"""A plain loader skips only where its data has provably started over."""

import itertools

import datasets
import lightning
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from support.patches import switched

SAVED_AT = 4


class Recording(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.rows = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.rows += (batch["row"] if isinstance(batch, dict) else batch).tolist()
        return self.weight * 1

    def on_train_batch_end(self, *args):
        if self.global_step == SAVED_AT:
            self.trainer.save_checkpoint("saved.ckpt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(loader, resume=None, steps=8):
    torch.manual_seed(bool(resume))
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, max_steps=steps)
    trainer.fit(model := Recording(), loader, ckpt_path=resume)
    return model.rows


def stream():
    return datasets.Dataset.from_dict({"row": range(40)}).to_iterable_dataset()


class Endless(IterableDataset):
    made = 0

    def __iter__(self):
        while True:
            Endless.made += 1
            yield torch.randint(1 << 30, ())


class StartsAt(torch.utils.data.Sampler):
    def __init__(self, start):
        self.rows = range(start, 40)

    def __iter__(self):
        return iter(self.rows)

    def __len__(self):
        return 40


class Shifted:
    def __init__(self, offset):
        self.offset = offset

    def __getitem__(self, index):
        return index + self.offset

    def __len__(self):
        return 40


HABITS = {
    "shifts its indices": lambda done: {"dataset": Shifted(done)},
    "skips a stream by hand": lambda done: {"dataset": stream().skip(done)},
    "takes a subset": lambda done: {"dataset": Subset(range(40), range(done, 40))},
    "reseeds on purpose": lambda done: {"dataset": stream().shuffle(seed=done, buffer_size=9)},
    "makes up data without end": lambda done: {"dataset": Endless()},
    "has a sampler that resumes": lambda done: {"dataset": range(40), "sampler": StartsAt(done)},
}


@pytest.mark.parametrize("batch_size", [2, 3])
@pytest.mark.parametrize("habit", HABITS)
def test_a_job_that_sees_to_its_own_data_is_left_alone(habit, batch_size):
    fit(DataLoader(batch_size=2, **HABITS[habit](0)))

    def resume():
        return fit(DataLoader(batch_size=batch_size, **HABITS[habit](2 * SAVED_AT)), "saved.ckpt")

    with switched(off=["all"]):
        without = resume()
    assert resume() == without


def test_a_table_skips_indices_and_loads_no_row():
    class Loading(list):
        def __getitem__(self, index):
            loaded.append(index)
            return index

    loaded = []
    whole = fit(DataLoader(Loading(range(40)), 2, shuffle=True))
    loaded.clear()
    assert fit(DataLoader(Loading(range(40)), 2, shuffle=True), "saved.ckpt") == whole[8:]
    assert set(loaded).isdisjoint(whole[:8])


def test_a_replay_shows_its_progress(monkeypatch, caplog):
    monkeypatch.setattr("shimkit._loaders.sources._SECONDS_BETWEEN_REPORTS", 0)
    fit(DataLoader(stream(), 2))
    assert fit(DataLoader(stream(), 2), "saved.ckpt") == list(range(8, 16))
    assert "Replayed 3 of 4 batches" in caplog.text


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_loader_that_defines_eq(kind):
    class Comparable(kind):
        def __eq__(self, other):
            return self is other

        __hash__ = None

    fit(Comparable(stream(), 2))
    assert fit(Comparable(stream(), 2), "saved.ckpt") == list(range(8, 16))


def test_a_dataset_that_holds_its_streams_in_a_list():
    class Mixture(IterableDataset):
        def __init__(self):
            self.streams = [stream().take(10)]

        def __iter__(self):
            return itertools.chain(*self.streams)

        def state_dict(self):
            return {"streams": [each.state_dict() for each in self.streams]}

        def load_state_dict(self, state):
            self.streams[0].load_state_dict(state["streams"][0])

    whole = fit(StatefulDataLoader(Mixture(), 2), steps=15)
    assert fit(StatefulDataLoader(Mixture(), 2), "saved.ckpt", steps=15) == whole[8:]
