"""A Lightning job that notes the rows on which it trains."""

import random

import datasets
import lightning
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

ALL = list(range(24))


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


def stream_of_all():
    return datasets.Dataset.from_dict({"i": ALL}).to_iterable_dataset(2)


def rows_as_a_tensor(rows):
    return torch.tensor([row["i"] for row in rows])


LOADERS = {
    "table": lambda: DataLoader(ALL, 2, shuffle=True),
    "stream": lambda: DataLoader(stream_of_all(), 2, collate_fn=rows_as_a_tensor),
    "stateful": lambda: StatefulDataLoader(stream_of_all(), 2, collate_fn=rows_as_a_tensor),
}
