"""Lightning counts an epoch without a batch as done, on each rank by itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shimkit._shards.empty_shard import (
    SPIN_PASSES,
    STREAM_CAUSES,
    STREAM_REMEDIES,
    Watch,
    supervising,
)
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-empty-shard",
    topic="shards",
    symptom="fit() hangs when one rank's stream is empty. When all are, it exits 0 with nothing "
    "trained, or spins for ever under max_steps.",
    cause="Only a loader with a length is checked, and only against its peers. Any other epoch "
    "without a batch counts as done.",
    cure="Raises EmptyShardError on that rank before the epoch's checkpoint, unless all ranks have "
    "run out together after training something.",
    window=Window("2.2.0", fault_is_older=True),
    upstream="https://github.com/Lightning-AI/pytorch-lightning/issues/20404",
    needs=("torch",),
)

_CAUSES = (*STREAM_CAUSES, "a stateful loader was resumed at the end of a pass and never rewinds")
_REMEDIES = (*STREAM_REMEDIES, "make a stateful loader reset its position when a pass ends")


@dataclass
class _Fit:
    watch: Watch
    is_resumed: bool
    step_at_epoch_start: int = 0
    resumed_at_end_of_pass: bool = False


_fits: dict[int, _Fit] = {}  # By the id of the trainer.


def _wraps(module: str, attribute: str) -> Callable[[Upstream], Upstream]:
    def declare(fix: Upstream) -> Upstream:
        for package in ("lightning.pytorch", "pytorch_lightning"):
            PATCH.wraps(f"{package}.loops.{module}", attribute)(fix)
        return fix

    return declare


@_wraps("fit_loop", "_FitLoop.run")
def _run_fit(upstream: Upstream, self: Any) -> Any:
    trainer = self.trainer
    watch = Watch("Lightning", (trainer.global_rank, trainer.world_size), _CAUSES, _REMEDIES)
    watch.between_passes()
    fit = _fits[id(trainer)] = _Fit(watch, self.epoch_loop.batch_progress.total.ready > 0)
    try:
        with supervising(watch.trainer):
            result = upstream(self)
    finally:
        _fits.pop(id(trainer), None)
    if not (watch.has_trained or _allows_empty(trainer) or 0 in (self.max_epochs, self.max_steps)):
        if self.max_batches == 0 and not fit.is_resumed:  # No epoch was begun.
            raise watch.error(trainer.current_epoch, "The training loader has a length of 0.")
        if self.max_batches == 0:
            watch.warn(trainer.current_epoch, "The loader has a length of 0 since the resume.")
    return result


@_wraps("training_epoch_loop", "_TrainingEpochLoop.on_run_start")
def _on_run_start(upstream: Upstream, self: Any, data_fetcher: Any) -> Any:
    result = upstream(self, data_fetcher)
    if fit := _fits.get(id(self.trainer)):
        fit.step_at_epoch_start = self.batch_progress.total.ready
        if getattr(data_fetcher, "batches", None):  # A stream's first batch is fetched ahead.
            fit.watch.fed(fit.step_at_epoch_start)
        elif not data_fetcher.done:
            fit.watch.between_passes(False)
    return result


@_wraps("training_epoch_loop", "_TrainingEpochLoop.run")
def _run_epoch(upstream: Upstream, self: Any, data_fetcher: Any) -> Any:
    result = upstream(self, data_fetcher)
    if fit := _fits.get(id(self.trainer)):
        fit.watch.between_passes()
        # With `training_step(dataloader_iter)`, a step begins even if there is nothing to fetch.
        if data_fetcher.fetched and self.batch_progress.total.ready > fit.step_at_epoch_start:
            fit.watch.has_trained = True
            fit.watch.empty_passes = 0
        elif data_fetcher.done and not _allows_empty(self.trainer):
            _judge(fit, self.trainer)
    return result


def _allows_empty(trainer: Any) -> bool:
    flag = "allow_zero_length_dataloader_with_multiple_devices"
    return any(
        getattr(each, flag, False) for each in (trainer.lightning_module, trainer.datamodule)
    )


def _judge(fit: _Fit, trainer: Any) -> None:
    watch, epoch, step = fit.watch, trainer.current_epoch, fit.step_at_epoch_start
    if fit.is_resumed and not (watch.has_trained or fit.resumed_at_end_of_pass):
        # A checkpoint from the end of a pass leaves one empty pass.
        fit.resumed_at_end_of_pass = True
        if why := watch.peer_with_data(step):
            loaders = trainer.fit_loop._combined_loader.flattened
            if not any(hasattr(loader, "load_state_dict") for loader in loaders):
                raise watch.error(epoch, why)
            watch.warn(epoch, f"{why} That is harmless if the resume left it nothing to read.")
        return
    watch.check(epoch, step)
    if trainer.max_epochs == -1 and watch.empty_passes >= SPIN_PASSES:
        raise watch.error(
            epoch, f"No rank has had a batch for {SPIN_PASSES} epochs, and no max_epochs ends that."
        )


@PATCH.reproducer
def _reproduce() -> Seen:
    from importlib import import_module, util

    import torch

    from shimkit._rigs.ranks import results_of, run_ranks

    pl = import_module("lightning.pytorch" if util.find_spec("lightning") else "pytorch_lightning")

    class Model(pl.LightningModule):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch: Any) -> Any:
            return self.layer(batch).sum()

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(rank: int) -> Any:
        trainer = pl.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, barebones=True
        )
        trainer.fit(Model(), iter(()))
        return trainer.current_epoch, trainer.global_step

    outcomes = run_ranks(fit)
    if all(outcome.error == "EmptyShardError" for outcome in outcomes):
        return Seen(False, "an empty stream on 2 ranks: EmptyShardError")
    if results_of(outcomes) != [(3, 0), (3, 0)]:
        raise RuntimeError(f"neither the fault nor the guard: {outcomes}")
    return Seen(True, "an empty stream on 2 ranks: fit() returned after 3 epochs and 0 steps")
