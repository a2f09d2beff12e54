"""A Lightning module that logs what its batches hold, for the reproducers and the tests.

A batch maps each key to its rows' values. The module logs their mean, weighted by their number.
"""

from typing import Any

from shimkit._rigs.lightning_package import import_trainer
from shimkit._rigs.ranks import results_of, run_ranks

Batch = dict[str, list[float]]


def logging_module(pl: Any, **log_options: Any) -> Any:
    """Return the module's class, for `lightning.pytorch` or `pytorch_lightning`."""
    import torch

    class LogsItsBatches(pl.LightningModule):  # type: ignore[misc]
        def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
            for key, rows in batch.items():
                options = {"sync_dist": True, "batch_size": len(rows)} | log_options
                self.log(key, torch.tensor(rows).mean(), **options)

        test_step = validation_step

    return LogsItsBatches


def training_module(pl: Any) -> Any:
    """Return the class of a module that logs its training batches for the epoch."""
    import torch

    class LogsInTraining(logging_module(pl, on_step=False, on_epoch=True)):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch: Batch, batch_idx: int) -> Any:
            self.validation_step(batch, batch_idx)
            return self.weight.square()

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 0.01)

    return LogsInTraining


def quiet_trainer(pl: Any, **changes: Any) -> Any:
    """Return a trainer for the process group that this rank is in."""
    import torch

    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {"accelerator": "cpu", "strategy": "ddp", "use_distributed_sampler": False}
    devices = torch.distributed.get_world_size()
    return pl.Trainer(devices=devices, **options | dict.fromkeys(off, False) | changes)


def validate_on_ranks(*batches_by_rank: list[Batch]) -> list[dict[str, float]]:
    """Return what `Trainer.validate` gives on each rank."""
    pl = import_trainer()

    def validate(rank: int) -> Any:
        batches = iter(batches_by_rank[rank])
        return quiet_trainer(pl).validate(logging_module(pl)(), batches, verbose=False)[0]

    return results_of(run_ranks(validate, len(batches_by_rank)))


def train_on_ranks(*batches_by_rank: list[Batch]) -> list[dict[str, float]]:
    """Return each rank's metrics after one epoch."""
    import torch._dynamo  # noqa: F401 - or each rank would import it for its optimiser

    pl = import_trainer()

    def train(rank: int) -> Any:
        trainer = quiet_trainer(pl, max_epochs=1, limit_val_batches=0)
        trainer.fit(training_module(pl)(), iter(batches_by_rank[rank]))
        return {key: float(value) for key, value in trainer.callback_metrics.items()}

    return results_of(run_ranks(train, len(batches_by_rank)))


def validate_rows_on_ranks(rows: list[float]) -> dict[str, float]:
    """Return the mean under Lightning's sampler on two ranks, as `logged` and by a `metric`."""
    import torch
    import torchmetrics

    pl = import_trainer()

    class Averages(pl.LightningModule):  # type: ignore[misc,name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.mean = torchmetrics.MeanMetric()

        def validation_step(self, batch: Any) -> None:
            self.mean.update(batch)
            self.log("metric", self.mean)
            self.log("logged", batch.mean(), sync_dist=True)

    def validate(rank: int) -> Any:
        trainer = quiet_trainer(pl, use_distributed_sampler=True)
        return trainer.validate(Averages(), torch.utils.data.DataLoader(rows), verbose=False)[0]

    means: dict[str, float] = results_of(run_ranks(validate))[0]
    return means
