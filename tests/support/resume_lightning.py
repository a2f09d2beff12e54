"""Lightning's `Trainer`, and a Fabric loop, as trainers of the resume oracle."""

import logging

import lightning
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import shimkit
from support.resume import Net, Trace, dataset, weights_of

for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)


def _placement(job):
    return {
        "accelerator": "cpu",
        "devices": job.ranks,
        "strategy": "ddp" if job.ranks > 1 else "auto",
    }


def _loader(job):
    data = dataset(job, torch.distributed.get_rank(), job.ranks)
    if "torch-sampler" in job.habits:
        sampler = torch.utils.data.RandomSampler(data)
        return StatefulDataLoader(data, sampler=sampler, **job.loader_options)
    return StatefulDataLoader(data, shuffle=job.data == "table", **job.loader_options)


class Module(lightning.LightningModule):
    def __init__(self, job, launch):
        super().__init__()
        self.net, self.job, self.launch = Net(), job, launch
        self.batches, self.unsaved = [], set(launch.save_at)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def training_step(self, batch):
        self.launch.begin_step(self.global_step)
        self.batches.append((self.global_step, batch["row"].tolist()))
        if self.global_step == self.job.steps - 1 and "max-epochs" in self.job.habits:
            self.trainer.should_stop = True
        return self.net(batch["row"])

    def save(self):
        if self.global_step in self.unsaved:
            self.unsaved.remove(self.global_step)
            self.trainer.save_checkpoint(self.launch.path(self.global_step))

    def on_train_start(self):
        if self.launch.save_at_once:
            self.trainer.save_checkpoint(self.launch.path(self.global_step))

    def on_train_epoch_start(self):
        if "set-epoch" in self.job.habits:
            self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)

    def on_train_batch_start(self, *args):
        if "before-batch" in self.job.habits:
            self.save()

    def on_train_batch_end(self, *args):
        waits = "after-epoch" in self.job.habits and self.trainer.is_last_batch
        if not waits and {"before-batch", "after-validation"}.isdisjoint(self.job.habits):
            self.save()

    def on_train_epoch_end(self):
        if "after-epoch" in self.job.habits:
            self.save()


class ValidatingModule(Module):
    def val_dataloader(self):
        return torch.utils.data.DataLoader(range(4))

    def validation_step(self, batch):
        self.net(batch)

    def on_validation_end(self):
        if "after-validation" in self.job.habits:
            self.save()


def train(job, launch, **options):
    """The habits say when it saves, whether it sets the epoch and validates, and what ends it."""
    validates = not {"validate", "after-validation"}.isdisjoint(job.habits)
    module = (ValidatingModule if validates else Module)(job, launch)
    end = {"max_epochs": 3} if "max-epochs" in job.habits else {"max_steps": job.steps}
    trainer = lightning.Trainer(
        **_placement(job),
        **{"enable_checkpointing": False} | end | options,
        accumulate_grad_batches=job.accumulation,
        val_check_interval=1 if validates else None,
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, _loader(job), ckpt_path=launch.resume)
    if "after-fit" in job.habits:
        trainer.save_checkpoint(launch.path(trainer.global_step))
    return Trace(module.batches, weights_of(module))


def train_with_fabric(job, launch):
    """Habits: "set-epoch" saves the epoch and sets it; "after-epoch" saves after the inner loop."""
    fabric = lightning.Fabric(**_placement(job))
    fabric.launch()
    model, batches, raw_loader = Net(), [], _loader(job)
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.01))
    loader = fabric.setup_dataloaders(raw_loader)
    if "lockstep" in job.habits:
        loader = shimkit.lockstep(loader)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0, "epoch": 0}
    if launch.resume:
        assert fabric.load(launch.resume, state) == {}
    if launch.save_at_once:
        fabric.save(launch.path(state["step"]), state)
    for _ in range(5):
        if "set-epoch" in job.habits:
            raw_loader.dataset.set_epoch(state["epoch"])
        for batch in loader:
            launch.begin_step(state["step"])
            batches.append((state["step"], batch["row"].tolist()))
            fabric.backward(model(batch["row"]))
            if len(batches) % job.accumulation:
                continue
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            waits = "after-epoch" in job.habits and state["step"] % job.epoch_steps == 0
            if state["step"] in launch.save_at and not waits:
                fabric.save(launch.path(state["step"]), state)
            if state["step"] == job.steps:
                return Trace(batches, weights_of(model))
        state["epoch"] += 1
        if "after-epoch" in job.habits and state["step"] in launch.save_at:
            fabric.save(launch.path(state["step"]), state)
    return Trace(batches, weights_of(model))
