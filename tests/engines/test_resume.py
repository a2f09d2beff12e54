"""The resume oracle on the engines that shard a model."""

import os
import re

import accelerate
import pytest
from lightning.fabric import strategies as fabric_strategies
from lightning.pytorch import strategies
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support import engines, resume_accelerate, resume_lightning, resume_transformers
from support.another_layout import steps_in
from support.inspection import assert_verdicts, inspect
from support.resume import Job, Launch, assert_resumes, start

# Small buckets, or each rank allocates gigabytes.
BUCKETS = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}


def shard(net, mesh):
    if mesh["tensor_parallel"].size() == 1:
        return fully_shard(net, mesh=mesh["data_parallel"])
    plan = {"layers.0": ColwiseParallel(), "layers.2": RowwiseParallel()}
    return parallelize_module(net, mesh["tensor_parallel"], plan)


def mesh_of(job):
    sizes = (1, 2) if job.engine == "tensor" else (2, 1)
    return dict(zip(("data_parallel_size", "tensor_parallel_size"), sizes, strict=True))


def deepspeed_config(job, **settings):
    config = engines.zero(int(job.engine[-1]), **settings)
    config["zero_optimization"] |= BUCKETS
    if "two-nodes" in job.habits:
        config["checkpoint"] = {"use_node_local_storage": True}
    return config


def plain_config(job):
    fixed = {"gradient_accumulation_steps": 1, "gradient_clipping": 0}
    return deepspeed_config(job, train_micro_batch_size_per_gpu=2, **fixed)


class Sharding(resume_lightning.Module):
    def configure_model(self):
        if self.device_mesh:
            shard(self.net, self.device_mesh)


def with_lightning(job, launch):
    if job.engine.startswith("zero"):
        engines.let_lightning_use_deepspeed()
        config = plain_config(job)
        del config["gradient_accumulation_steps"]
        strategy = strategies.DeepSpeedStrategy(config=config, process_group_backend="gloo")
        if "two-nodes" in job.habits:  # Two paths stand in for one path on two disks.
            strategy.broadcast = lambda value, src=0: value
    else:
        strategy = strategies.ModelParallelStrategy(**mesh_of(job))
    return resume_lightning.train(job, launch, strategy=strategy, kind=Sharding)


def with_fabric(job, launch):
    if job.engine.startswith("zero"):
        engines.let_lightning_use_deepspeed()
        config = plain_config(job)
        strategy = fabric_strategies.DeepSpeedStrategy(config=config, process_group_backend="gloo")
    else:
        strategy = fabric_strategies.ModelParallelStrategy(shard, **mesh_of(job))
    return resume_lightning.train_with_fabric(job, launch, strategy)


def with_accelerate(job, launch):
    def on_deepspeed(model, **options):
        engines.let_accelerate_use_deepspeed()
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        plugin = accelerate.DeepSpeedPlugin(plain_config(job), zero3_init_flag=False)
        accelerate.state.AcceleratorState._reset_state()
        accelerator = accelerate.Accelerator(deepspeed_plugin=plugin, **options)
        assert accelerator.num_processes == 2
        return accelerator

    return resume_accelerate.train(job, launch, on_deepspeed)


def with_transformers(job, launch):
    engines.let_accelerate_use_deepspeed()
    options = {"use_cpu": False, "optim": "adamw_torch", "deepspeed": deepspeed_config(job)}
    return resume_transformers.train(job, launch, **options)


def on(engine, data="shuffle", *habits):
    return Job(data, ranks=2, engine=engine, batch_size=4 * (engine == "tensor"), habits=habits)


@pytest.mark.parametrize(
    ("train", "job"),
    [
        (with_lightning, on("fsdp2")),
        (with_lightning, on("tensor", "filter", "plain-loader")),
        (with_lightning, on("zero-2", "table", "plain-loader")),
        (with_lightning, on("zero-3")),
        (with_lightning, on("zero-2", "filter", "two-nodes")),
        (with_fabric, on("fsdp2")),
        (with_fabric, on("tensor")),
        (with_fabric, on("zero-2")),
        (with_accelerate, on("zero-2")),
        (with_accelerate, on("zero-3", "table", "plain-loader")),
        (with_accelerate, on("zero-2", "filter", "two-nodes")),
        (with_transformers, on("zero-2", "filter", "two-nodes")),
        (with_transformers, on("zero-3")),
    ],
    ids=lambda value: getattr(value, "__name__", None) or repr(value),
)
def test_the_right_rows_by_default(train, job):
    def on_its_own_disk(job, launch):
        """DeepSpeed wants node 0's `latest`, and the peers' optimizer files, unread."""
        for own in list(launch.resume.glob("*/*_optim_states.pt")) if launch.resume else ():
            (launch.resume / "latest").write_text(own.parent.name)
            for rank in range(job.ranks):
                peers = own.with_name(re.sub(r"pp_rank_\d", f"pp_rank_{rank}", own.name))
                if not peers.exists():
                    peers.symlink_to(own)
        return train(job, launch)

    assert_resumes(on_its_own_disk if "two-nodes" in job.habits else train, job, weights=False)


@pytest.mark.parametrize("engines_in_turn", [("fsdp2", "tensor"), ("tensor", "fsdp2")], ids=str)
def test_data_parallel_ranks_become_one_tensor_parallel_group(engines_in_turn, tmp_path):
    first, second = (on(engine, "filter").but(max_steps=24) for engine in engines_in_turn)
    launch = Launch(tmp_path, save_at=(5,))
    whole, _ = start(with_lightning, first, launch)
    rest, said = start(with_lightning, second, Launch(tmp_path / "rest", launch.path(5)))
    peers = whole if first.engine == "tensor" else rest
    assert peers[0].batches == peers[1].batches
    peers.pop()
    assert (steps_in(rest), said) == ({n: v for n, v in steps_in(whole).items() if n >= 5}, [])


@pytest.mark.parametrize(
    ("train", "job", "kind"),
    [
        (with_lightning, on("fsdp2"), "Lightning"),
        (with_lightning, on("zero-3"), "Lightning"),
        (with_fabric, on("fsdp2"), "Fabric"),
        (with_fabric, on("zero-2"), "Fabric"),
        (with_accelerate, on("zero-2"), "accelerate"),
        (with_transformers, on("zero-3"), "Trainer"),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value),
)
def test_inspect_reads_a_sharded_checkpoint(train, job, kind, tmp_path):
    (record,) = assert_verdicts(train, job, tmp_path, {5: "exact"})
    assert record["kind"] == kind
    assert [(each["rank"], each["rows"]) for each in record["positions"]] == [(0, 10), (1, 10)]
    folder = tmp_path / "checkpoint-5"
    os.truncate(max([*folder.glob("*.distcp"), *folder.glob("*/*_optim_states.pt")]), 100)
    assert inspect(folder)["verdict"] == "fails"
