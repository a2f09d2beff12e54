"""Lightning's `Trainer`, and a Fabric loop, as trainers of the resume oracle."""

import logging

import lightning
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import shimkit
from shimkit.patching import is_applied
from support.resume import Net, Trace, dataset, weights_of

for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)


def _placement(job, strategy=None):
    placement = {"devices": job.ranks, "strategy": strategy or ("ddp" if job.ranks > 1 else "auto")}
    if "two-nodes" in job.habits:
        placement |= {"devices": 1, "num_nodes": job.ranks}
    return {"accelerator": "cpu"} | placement


def _loader(job):
    ranks = 1 if job.engine == "tensor" else job.ranks
    data = dataset(job, torch.distributed.get_rank() % ranks, ranks)
    kind = torch.utils.data.DataLoader if "plain-loader" in job.habits else StatefulDataLoader
    options = job.loader_options
    if "own-generator" in job.habits:
        options["generator"] = torch.Generator().manual_seed(3)
    if "torch-sampler" in job.habits:
        return kind(data, sampler=torch.utils.data.RandomSampler(data), **options)
    if "weighted-sampler" in job.habits:
        sampler = torch.utils.data.WeightedRandomSampler([1] * len(data), len(data), False)
        return kind(data, sampler=sampler, **options)
    return kind(data, shuffle=job.data == "table", **options)


class Module(lightning.LightningModule):
    def __init__(self, job, launch):
        super().__init__()
        self.net, self.job, self.launch = Net(), job, launch
        self.batches, self.unsaved = [], set(launch.save_at)

    def configure_optimizers(self):
        if "estimates-steps" in self.job.habits:
            assert self.trainer.estimated_stepping_batches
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
        assert self.current_epoch < 10, "the job spins through empty epochs"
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


def train(job, launch, *, strategy=None, kind=None, **options):
    """The habits say when it saves, whether it sets the epoch and validates, and what ends it."""
    validates = not {"validate", "after-validation"}.isdisjoint(job.habits)
    module = (kind or (ValidatingModule if validates else Module))(job, launch)
    job.seed(launch)
    end = {"max_epochs": 3} if "max-epochs" in job.habits else {"max_steps": job.steps}
    if "estimates-steps" in job.habits:  # Without a limit on the epochs, it needs no loader.
        end["max_epochs"] = 3
    trainer = lightning.Trainer(
        **_placement(job, strategy),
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


def train_with_fabric(job, launch, strategy=None):
    """Habits: "set-epoch" saves the epoch and sets it; "after-epoch" saves after the inner loop."""
    fabric = lightning.Fabric(**_placement(job, strategy))
    fabric.launch()
    model, batches, raw_loader = Net(), [], _loader(job)
    if job.engine in ("fsdp2", "tensor"):  # The optimizer needs the sharded parameters.
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters(), lr=0.01))
    else:
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.01))
    loader = fabric.setup_dataloaders(raw_loader)
    if "lockstep" in job.habits and is_applied("lightning-fabric-resume"):
        loader = shimkit.lockstep(loader)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0, "epoch": 0}
    if launch.resume:
        assert not fabric.load(launch.resume, state).keys() & state.keys() - {"optimizer"}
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
