"""A Lightning fit of a single weight, for the reproducers of the shard patches."""

from typing import Any

import torch

from shimkit._rigs.lightning_package import import_trainer
from shimkit._rigs.ranks import Outcome, run_ranks


def fit_on_two_ranks(*batches_by_rank: list[float], **limits: int) -> list[Outcome]:
    """Each rank returns the epoch and the step that it has reached. An empty list is a stream."""
    pl = import_trainer()

    class Model(pl.LightningModule):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch: float) -> Any:
            return (self.weight * batch).sum()

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(rank: int) -> tuple[int, int]:
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", barebones=True, **limits)
        batches = torch.tensor(batches_by_rank[rank])
        trainer.fit(Model(), batches if len(batches) else iter(()))
        return trainer.current_epoch, trainer.global_step

    return run_ranks(fit)
