"""Tiny Lightning and Fabric jobs over a stream of numbered rows, for the reproducers."""

import itertools
import os
import tempfile
from typing import Any, NamedTuple

import datasets
import torch

from shimkit._rigs.lightning_package import import_fabric, import_trainer
from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._rigs.streams import loader, shimkit_warnings

_FABRIC = import_fabric()


class Step(NamedTuple):
    row: int
    draw: float  # From the global random generator.


def _loader(rows: range, drop_below: int = 0) -> Any:
    stream = datasets.Dataset.from_dict({"row": list(rows)}).to_iterable_dataset(num_shards=5)
    return loader(stream.filter(lambda row: row["row"] >= drop_below), workers=0)


def fit_and_resume(saved_at: int, *, estimates_steps: bool = False) -> list[list[Step]]:
    """Return the steps of a fit over two epochs of ten rows, and those of its resume."""
    pl = import_trainer()

    class Model(pl.LightningModule):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.steps: list[Step] = []

        def training_step(self, batch: Any) -> Any:
            self.steps.append(Step(batch["row"].item(), torch.rand(()).item()))
            return self.weight * 1

        def on_train_batch_end(self, *args: Any) -> None:
            if self.global_step == saved_at and not self.trainer.is_last_batch:
                self.trainer.save_checkpoint(path)

        def on_train_epoch_start(self) -> None:
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)

        def on_train_epoch_end(self) -> None:
            if self.global_step == saved_at:
                self.trainer.save_checkpoint(path)

        def configure_optimizers(self) -> Any:
            steps = self.trainer.estimated_stepping_batches if estimates_steps else 20
            return torch.optim.SGD(self.parameters(), lr=2 / steps)

    epochs = 2 if estimates_steps else None
    with tempfile.TemporaryDirectory() as folder, shimkit_warnings():
        path, models = os.path.join(folder, "saved.ckpt"), [Model(), Model()]
        for model, checkpoint in zip(models, (None, path), strict=True):
            trainer = pl.Trainer(accelerator="cpu", barebones=True, max_epochs=epochs, max_steps=20)
            trainer.fit(model, _loader(range(10)), ckpt_path=checkpoint)
    return [model.steps for model in models]


def epoch_with_another_batch_size() -> list[int]:
    """Return the rows of an epoch that goes on, after 6 rows, with two rows a batch."""
    pl, rows = import_trainer(), list[int]()

    class Model(pl.LightningModule):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch: Any) -> Any:
            rows.extend(batch.tolist())
            return self.weight * 1

        def on_train_batch_end(self, *args: Any) -> None:
            if self.global_step == 6:
                self.trainer.save_checkpoint(path)

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    with tempfile.TemporaryDirectory() as folder, shimkit_warnings():
        path = os.path.join(folder, "saved.ckpt")
        for size, steps, checkpoint in ((1, 6, None), (2, -1, path)):
            trainer = pl.Trainer(accelerator="cpu", barebones=True, max_epochs=1, max_steps=steps)
            data = torch.utils.data.DataLoader(range(24), size)
            trainer.fit(Model(), data, ckpt_path=checkpoint)
    return rows


def fabric_rows_after_resume() -> list[int]:
    """Rank 0 has rows 2 to 9, and rank 1 rows 10 to 19. Return the row of each after three."""

    def job(rank: int) -> int:
        fabric = _launch_fabric()
        first, resumed = (_loader(range(10 * rank, 10 * rank + 10), 2) for _ in range(2))
        list(itertools.islice(first, 3))
        fabric.save(path, {"loader": first})
        fabric.load(path, {"loader": resumed})
        return int(next(iter(resumed))["row"])

    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "saved.ckpt")
        return results_of(run_ranks(job))


def _launch_fabric() -> Any:
    fabric = _FABRIC.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    return fabric
