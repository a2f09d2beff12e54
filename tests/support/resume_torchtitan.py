"""torchtitan 0.2.2's real trainer, on CPUs, as a trainer of the resume oracle.

There is no GPU, so the device's memory counters are stand-ins. The model is a one-layer Llama with
dropout added, and the tokenizer gives one token for each byte.
"""

import dataclasses
import logging
import types
from unittest import mock

import torch

from shimkit._rigs.torchtitan_loader import Bytes
from support.resume import Trace, dataset, weights_of

with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
    from torchtitan import train as titan
    from torchtitan.components import metrics
    from torchtitan.config import ConfigManager
    from torchtitan.hf_datasets import DatasetConfig, text_datasets
    from torchtitan.protocols.train_spec import get_train_spec

logging.getLogger().setLevel(logging.ERROR)

_MEMORY = mock.Mock(
    get_device_name=lambda device: "A100",
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=1),
    memory_stats=lambda device: {},
)


def _spec():
    spec = get_train_spec("llama3")
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": 128, "multiple_of": 16}
    model = dataclasses.replace(spec.model_args["debugmodel"], **sizes)
    return dataclasses.replace(
        spec, model_args={"debugmodel": model}, build_tokenizer_fn=lambda config: Bytes()
    )


def _config(job, launch):
    batch_size = job.loader_options["batch_size"]
    options = {
        "job.dump_folder": launch.folder,
        "model.name": "llama3",
        "model.flavor": "debugmodel",
        "model.hf_assets_path": ".",
        "training.dataset": "numbers",
        "training.steps": job.steps,
        "training.seq_len": 6,
        "training.local_batch_size": batch_size,
        "training.global_batch_size": batch_size * job.ranks * job.accumulation,
        "training.dataloader.num_workers": job.workers,
        "training.mixed_precision_param": "float32",
        "training.gc_freq": 1000,
        "lr_scheduler.warmup_steps": 2,
        "parallelism.data_parallel_replicate_degree": job.ranks,
        "parallelism.data_parallel_shard_degree": 1,
        "activation_checkpoint.mode": "none",
        "metrics.log_freq": 1000,
        "debug.seed": 0,
        "checkpoint.keep_latest_k": 0,
    }
    words = [f"--{name}={value}" for name, value in options.items()]
    return ConfigManager().parse_args([*words, "--checkpoint.enable"])


def train(job, launch):
    """Each row becomes a document of five bytes and two markers, so a sample is about one row."""
    text_datasets.DATASETS["numbers"] = DatasetConfig(
        "local",
        lambda path: dataset(job),
        lambda row: f"{row['row']:05}"[row["row"] % 2 :] + "." * (row["row"] % 3),
    )
    with (
        mock.patch.object(metrics, "device_module", _MEMORY),
        mock.patch.object(titan.train_spec_module, "get_train_spec", return_value=_spec()),
        mock.patch.object(titan.dist_utils, "set_pg_timeouts"),  # It names a GPU.
        mock.patch.object(titan.utils.GarbageCollection, "collect"),
        mock.patch.object(titan, "time", mock.Mock(wraps=titan.time, sleep=lambda seconds: None)),
    ):
        trainer = titan.Trainer(_config(job, launch))
        batches = _steer(trainer, launch)
        trainer.train()
        trainer.close()
    return Trace(batches, weights_of(trainer.model_parts[0]))


def _steer(trainer, launch):
    batches, checkpoints = [], trainer.checkpointer

    def embed(module, inputs, output):
        launch.begin_step(trainer.step - 1)
        batches.append((trainer.step - 1, inputs[0].tolist()))
        return torch.nn.functional.dropout(output, 0.5)

    trainer.model_parts[0].tok_embeddings.register_forward_hook(embed)
    load = checkpoints.load

    def load_and_maybe_save(step):
        if launch.resume:
            checkpoints.folder = str(launch.resume.parent)
            load(int(launch.resume.name.partition("-")[2]))
        checkpoints.folder = str(launch.folder)
        if launch.save_at_once:
            checkpoints.save(trainer.step)

    checkpoints.load = load_and_maybe_save
    checkpoints._should_save = lambda step, last_step=False: (
        step in launch.save_at or (launch.save_at_once and not batches)
    )
    return batches
