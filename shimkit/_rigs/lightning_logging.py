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
