"""Programs that work without the resume patches, and so have to work with them."""

import collections
import dataclasses

import lightning
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata import stateful_dataloader as torchdata

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.seen.append(int(batch))
        return self.layer(batch.float()).sum()

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Stream(IterableDataset):
    def __init__(self, note=None):
        self.row, self.note = 0, note

    def __iter__(self):
        while True:
            self.row += 1
            yield self.row

    def state_dict(self):
        return {"row": self.row, "note": self.note}

    def load_state_dict(self, state):
        self.row = state["row"]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(loader, model=None, ckpt_path=None, **options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", **quiet, **options)
    trainer.fit(model or Model(), loader, ckpt_path=ckpt_path)
    return trainer


def resume_a_finished_fit(new_loader, **options):
    path = fit(new_loader(), max_epochs=1, **options).checkpoint_callback.best_model_path
    return fit(new_loader(), ckpt_path=path, max_epochs=1, **options)


def table():
    return torchdata.StatefulDataLoader(range(3))


def test_testing_and_saving_after_a_resume_with_nothing_left():
    trainer = resume_a_finished_fit(table)
    trainer.test(trainer.model, DataLoader(range(1)), verbose=False)
    trainer.save_checkpoint("final.ckpt")


@pytest.mark.parametrize("kind", [DataLoader, torchdata.StatefulDataLoader])
def test_a_second_stage_with_other_data_after_a_resume_with_nothing_left(kind):
    trainer = resume_a_finished_fit(
        lambda: torchdata.StatefulDataLoader(Stream()), limit_train_batches=3
    )
    trainer.fit_loop.max_epochs = 2
    trainer.fit(trainer.model, kind(Stream()))
    assert trainer.model.seen[0] < 4  # Where the first stage's stream would go on.


def test_a_second_stage_with_the_same_loader_goes_on():
    trainer = resume_a_finished_fit(
        lambda: torchdata.StatefulDataLoader(Stream()), limit_train_batches=3
    )
    trainer.fit_loop.max_epochs = 2
    trainer.fit(trainer.model, trainer.train_dataloader)
    assert trainer.model.seen[0] >= 4


def test_a_hook_that_forces_a_reload():
    class Reloading(Model):
        def on_train_epoch_end(self):
            self.trainer.fit_loop._combined_loader = None

    assert fit(DataLoader(range(2)), Reloading(), max_epochs=2).model.seen == [0, 1, 0, 1]


def test_a_class_that_only_has_the_name_of_torchdatas():
    class StatefulDataLoader:
        loaded = None

        def __iter__(self):
            return iter(torch.ones(2, 1))

        def state_dict(self):
            return {"row": 1}

        def load_state_dict(self, state):
            self.loaded = state

    loader, fabric = StatefulDataLoader(), lightning.Fabric(accelerator="cpu")
    assert fit(loader, max_epochs=1).global_step == 2
    fabric.save("fabric.ckpt", {"loader": loader})
    fabric.load("fabric.ckpt", {"loader": loader})
    assert loader.loaded == {"row": 1}


def test_a_subclass_that_adds_a_key_to_the_state():
    class Loader(torchdata.StatefulDataLoader):
        def state_dict(self):
            return super().state_dict() | {"stage": 7}

        def load_state_dict(self, state):
            state = dict(state)
            self.stage = state.pop("stage")
            super().load_state_dict(state)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=5)
    fit(Loader(Stream()), max_steps=5, callbacks=[saving])
    loader = Loader(Stream())
    assert fit(loader, ckpt_path=saving.best_model_path, max_steps=7).model.seen == [6, 7]
    assert loader.stage == 7


@dataclasses.dataclass(frozen=True)
class Cursor:
    shard: int


@pytest.mark.parametrize("note", [Cursor(1), range(3), collections.deque([1], maxlen=3)], ids=repr)
def test_fabric_saves_a_datasets_state_as_it_is(note):
    loader = torchdata.StatefulDataLoader(Stream(note))
    lightning.Fabric(accelerator="cpu").save("fabric.ckpt", {"loader": loader})
    saved = torch.load("fabric.ckpt", weights_only=False)["loader"]
    assert repr(saved["dataset_state"]["note"]) == repr(note)
    assert "shimkit" in saved
