"""The shard guards on the engines that shard a model, and on the code paths of a device backend."""

import functools
import os
import random
import time
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from support import engines, shard_loops, shards
from support.shards import Passes, assert_reported, observe

# Small buckets, or each rank allocates gigabytes.
BUCKETS = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
SEEDS = range(int(os.environ.get("GUARD_SEEDS", "3")))


class AccelerateLoop(shard_loops.Loop):
    name, rows_per_batch = "accelerate", 2

    def __init__(self, stage=0):
        options = {"cpu": True}
        if stage:
            engines.let_accelerate_use_deepspeed()
            os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
            plugin = accelerate.DeepSpeedPlugin(zero_stage=stage, zero3_init_flag=False)
            plugin.deepspeed_config["zero_optimization"].update(BUCKETS)
            plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 1
            options = {"deepspeed_plugin": plugin}
        config = accelerate.DataLoaderConfiguration(dispatch_batches=False)
        accelerator = accelerate.Accelerator(dataloader_config=config, **options)
        assert accelerator.num_processes == 2
        self.prepare, self.backward = accelerator.prepare_data_loader, accelerator.backward
        model = shards.Net()
        self.model, self.optimizer = accelerator.prepare(
            model, torch.optim.Adam(model.parameters())
        )


class FsdpLoop(shard_loops.Loop):
    name = "Lightning Fabric"

    def __init__(self):
        strategy = ModelParallelStrategy(
            lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), 2, 1
        )
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
        fabric.launch()
        self.prepare, self.backward = fabric.setup_dataloaders, fabric.backward
        self.model = fabric.setup(shards.Net())
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)


LOOPS = {
    "device backend": AccelerateLoop,
    "ZeRO-2": functools.partial(AccelerateLoop, 2),
    "ZeRO-3": functools.partial(AccelerateLoop, 3),
    "FSDP2": FsdpLoop,
}


def backend_of(engine):
    return "cpu:gloo" if engine == "device backend" else "gloo"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("engine", LOOPS)
def test_random_loops_follow_the_rule(engine, seed):
    job = shard_loops.random_loop(LOOPS[engine], seed, may_join=False)
    shards.assert_follows_the_rule(job, must_raise=False, backend=backend_of(engine))


def gather_a_metric(loop):
    dist.all_gather_into_tensor(torch.zeros(2), torch.ones(1))


def gather_a_weight(loop):
    next(loop.model.parameters()).full_tensor()


@pytest.mark.parametrize(
    ("engine", "then"),
    [(engine, gather_a_metric) for engine in LOOPS] + [("FSDP2", gather_a_weight)],
)
def test_the_rank_that_runs_out_raises(engine, then):
    def job(rank):
        loop = LOOPS[engine]()
        for batch in loop.stream(3 if rank else 4):
            loop.step(batch)
        then(loop)

    outcome = observe(job, backend=backend_of(engine)).outcomes[1]
    assert_reported(outcome, getattr(LOOPS[engine], "name", "accelerate"), 1, 0, "uneven")


def test_deepspeed_names_an_empty_rank_whose_peer_is_late():
    def job(rank):
        loop = AccelerateLoop(2)
        while rank == 0 and not Path("rank 1 is done").exists():
            time.sleep(0.01)
        for batch in loop.stream(0 if rank else 1):
            loop.step(batch)
        Path("rank 1 is done").touch()
        dist.barrier()

    assert_reported(observe(job).outcomes[1], "accelerate", 1, 0)


def transformers_job(stage, sizes, by_epoch):
    class OwnLoader(transformers.Trainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset)

    def job(rank):
        engines.let_accelerate_use_deepspeed()
        config = engines.zero(stage)
        config["zero_optimization"].update(BUCKETS)
        arguments = transformers.TrainingArguments(
            "out",
            deepspeed=config,
            optim="adamw_torch",
            max_steps=7,
            per_device_train_batch_size=1,
            save_strategy="no",
            logging_strategy="epoch" if by_epoch else "no",
            report_to=[],
            disable_tqdm=True,
        )
        assert arguments.world_size == 2
        trainer = OwnLoader(shards.Net(), arguments, train_dataset=Passes(*sizes[rank]))
        return trainer.train().global_step

    return job


def lightning_job(sizes, by_epoch):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = shards.Net()

        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return self.net(batch["x"])["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def job(rank):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=lightning.pytorch.strategies.ModelParallelStrategy(2, 1),
            barebones=True,
            **{"max_epochs": 3} if by_epoch else {"max_steps": 7},
        )
        trainer.fit(Model(), DataLoader(Passes(*sizes[rank])))
        return trainer.global_step

    return job


TRAINERS = {
    "ZeRO-2": functools.partial(transformers_job, 2),
    "ZeRO-3": functools.partial(transformers_job, 3),
    "FSDP2": lightning_job,
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("engine", TRAINERS)
def test_random_trainer_jobs_follow_the_rule(engine, seed):
    generator = random.Random(seed)
    job = TRAINERS[engine](shards.random_passes(generator), generator.random() < 0.5)
    shards.assert_follows_the_rule(job, must_raise=True)
