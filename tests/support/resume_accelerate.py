"""A hand-written accelerate loop as a trainer of the resume oracle."""

import os
from unittest import mock

import torch
from accelerate import Accelerator, DataLoaderConfiguration

from support.resume import Net, Trace, dataset, weights_of


class Counts:
    step = epoch = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def train(job, launch):
    """Habits: "set-epoch" saves the epoch and sets it; "after-epoch" saves after the inner loop."""
    config = DataLoaderConfiguration(
        dispatch_batches=job.dispatch, use_stateful_dataloader=True, use_seedable_sampler=True
    )
    accelerator = Accelerator(
        cpu=True, dataloader_config=config, gradient_accumulation_steps=job.accumulation
    )
    model, counts, batches = Net(), Counts(), []
    loader = torch.utils.data.DataLoader(
        dataset(job), shuffle=job.data == "table", **job.loader_options
    )
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.Adam(model.parameters(), lr=0.01), loader
    )
    accelerator.register_for_checkpointing(counts)
    if launch.resume:
        # accelerate 1.0 cannot load its own random state on a newer torch without this.
        with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
            accelerator.load_state(str(launch.resume))
    if launch.save_at_once:
        accelerator.save_state(str(launch.path(counts.step)))
    for _ in range(5):
        if "set-epoch" in job.habits:
            loader.set_epoch(counts.epoch)
        for batch in loader:
            launch.begin_step(counts.step)
            batches.append((counts.step, batch["row"].tolist()))
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["row"]))
                optimizer.step()
                optimizer.zero_grad()
            counts.step += accelerator.sync_gradients
            waits = "after-epoch" in job.habits and loader.end_of_dataloader
            if accelerator.sync_gradients and counts.step in launch.save_at and not waits:
                accelerator.save_state(str(launch.path(counts.step)))
            if counts.step == job.steps:
                return Trace(batches, weights_of(model))
        counts.epoch += 1
        if "after-epoch" in job.habits and counts.step in launch.save_at:
            accelerator.save_state(str(launch.path(counts.step)))
    return Trace(batches, weights_of(model))
