"""A data module that saves its stream's own state, which says nothing of the workers' position."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore")


class Data(lightning.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.stream = datasets.Dataset.from_dict({"i": range(12)}).to_iterable_dataset(2)

    def train_dataloader(self):
        return DataLoader(self.stream, num_workers=2, multiprocessing_context="fork")

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.seen.append(int(batch["i"]))
        return self.layer(batch["i"].float()).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_the_trainer_finds_its_own_place(tmp_path):
    def fit(ckpt_path=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1
        )
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=saver, **quiet)
        trainer.fit(model := Model(), Data(), ckpt_path=ckpt_path)
        return model.seen

    whole = fit()
    assert fit(tmp_path / "step=5.ckpt") == whole[5:]
