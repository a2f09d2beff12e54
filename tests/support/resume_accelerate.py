"""A hand-written accelerate loop as a trainer of the resume oracle."""

import os
from unittest import mock

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import ProjectConfiguration

from support.resume import Net, Trace, dataset, weights_of


class Counts:
    step = epoch = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def train(job, launch, accelerate=None):
    """Habits: "set-epoch" saves the epoch and sets it; "after-epoch" saves after the inner loop.

    With "plain-loader", it resumes by `skip_first_batches`. `accelerate(model, **options)` returns
    the accelerator, and may shard the model.
    """
    is_plain = "plain-loader" in job.habits
    config = DataLoaderConfiguration(
        dispatch_batches=job.dispatch,
        use_stateful_dataloader=not is_plain,
        use_seedable_sampler="torch-sampler" not in job.habits,
    )
    options = {"dataloader_config": config, "gradient_accumulation_steps": job.accumulation}
    if "two-nodes" in job.habits:
        options["project_config"] = ProjectConfiguration(save_on_each_node=True)
    model, counts, batches = Net(), Counts(), []
    accelerator = accelerate(model, **options) if accelerate else Accelerator(cpu=True, **options)
    job.seed(launch)
    loader = torch.utils.data.DataLoader(
        dataset(job), shuffle=job.data == "table", **job.loader_options
    )
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.Adam(model.parameters(), lr=0.01), loader
    )
    accelerator.register_for_checkpointing(counts)

    def save():
        if accelerator.is_main_process or "main-saves" not in job.habits:
            accelerator.save_state(str(launch.path(counts.step)))

    if launch.resume:
        # accelerate 1.0 cannot load its own random state on a newer torch without this.
        with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
            accelerator.load_state(str(launch.resume))
    if launch.save_at_once:
        save()
    done = counts.step % job.epoch_steps * job.accumulation if is_plain else 0
    counts.epoch = counts.step // job.epoch_steps if is_plain else counts.epoch
    for _ in range(5):
        if "set-epoch" in job.habits:
            loader.set_epoch(counts.epoch)
        active, done = accelerator.skip_first_batches(loader, done) if done else loader, 0
        for batch in active:
            launch.begin_step(counts.step)
            batches.append((counts.step, batch["row"].tolist()))
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["row"]))
                optimizer.step()
                optimizer.zero_grad()
            counts.step += accelerator.sync_gradients
            waits = "after-epoch" in job.habits and active.end_of_dataloader
            if accelerator.sync_gradients and counts.step in launch.save_at and not waits:
                save()
            if counts.step == job.steps:
                return Trace(batches, weights_of(model))
        counts.epoch += 1
        if "after-epoch" in job.habits and counts.step in launch.save_at:
            save()
    return Trace(batches, weights_of(model))
