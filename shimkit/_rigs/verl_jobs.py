"""Runs verl's real loops, loaders and checkpoints without Ray. The engine is stood in for."""

import contextlib
import io
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from omegaconf import OmegaConf
from verl.trainer import sft_trainer
from verl.utils import tensordict_utils


def sft(
    rows: Sequence[int],
    folder: str,
    resume_from: str | None = None,
    *,
    module: Any = sft_trainer,
    batch_size: int = 2,
    workers: int = 0,
    **settings: Any,
) -> list[list[int]]:
    """Return this rank's rows in each step, and save after each. `settings` go under `trainer`."""
    steps: list[list[int]] = []

    def train_batch(data: Any) -> Any:
        steps.append(data["input_ids"][:, 0].tolist())
        metrics = dict.fromkeys(("loss", "grad_norm", "lr", "mfu"), 0.0)
        output = tensordict_utils.get_tensordict({}, {"metrics": metrics})
        return output if module is sft_trainer else mock.Mock(get=lambda: output)

    trainer = object.__new__(module.SFTTrainer)
    vars(trainer).update(
        dict.fromkeys(("rank", "start_profile_step", "end_profile_step"), 0),
        config=_config(folder, resume_from, batch_size, workers, settings),
        device_name="cpu",
        engine=mock.Mock(
            get_data_parallel_rank=torch.distributed.get_rank,
            get_data_parallel_size=torch.distributed.get_world_size,
            get_data_parallel_group=lambda: None,
        ),
        training_client=mock.Mock(train_batch=train_batch),
        model_config=mock.Mock(tokenizer=mock.Mock(pad_token_id=0)),
        optimizer_config=mock.Mock(),
        train_dataset=_AsSamples(rows),
        val_dataset=None,
    )
    for_gpus = dict.fromkeys(("aggressive_empty_cache", "log_gpu_memory_usage"), mock.Mock())
    quiet = {"Tracking": mock.Mock(), "tqdm": lambda batches, **_: batches}
    with mock.patch.dict(vars(module), for_gpus | quiet), contextlib.redirect_stdout(io.StringIO()):
        trainer._build_dataloader()
        if module is sft_trainer:
            trainer._init_engine()
        trainer._build_ckpt_handler()
        trainer.resume_global_step = trainer.ckpt_handler.load_checkpoint()
        trainer.fit()
    return steps


class _AsSamples:
    def __init__(self, rows: Sequence[int]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"input_ids": torch.tensor([self._rows[index]]), "attention_mask": torch.ones(1)}


def _config(
    folder: str, resume_from: str | None, batch_size: int, workers: int, settings: dict[str, Any]
) -> Any:
    sizes = {"use_dynamic_bsz": False, "max_token_len_per_gpu": 1, "micro_batch_size_per_gpu": 1}
    data = {"train_batch_size": batch_size, "num_workers": workers, "pad_mode": "right", **sizes}
    trainer = {
        **dict.fromkeys(("project_name", "experiment_name", "logger", "total_training_steps")),
        "total_epochs": 2,
        "save_freq": 1,
        "test_freq": -1,
        "balance_batch": False,
        "default_local_dir": folder,
        "resume_mode": "resume_path" if resume_from else "disable",
        "resume_from_path": resume_from,
    }
    model = {"use_remove_padding": False}
    return OmegaConf.create({"data": data, "model": model, "trainer": trainer | settings})


def load_into_ppo(loader: Any, state: dict[str, Any], step: int) -> None:
    """Have the PPO trainer of a job of two epochs load a checkpoint with this state."""
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        (checkpoint := Path(folder, f"global_step_{step}")).mkdir()
        torch.save(state, checkpoint / "data.pt")
        unset = dict.fromkeys(("default_hdfs_dir", "del_local_ckpt_after_load"))
        trainer = object.__new__(RayPPOTrainer)
        vars(trainer).update(
            config=_config(folder, str(checkpoint), 0, 0, unset),
            actor_rollout_wg=mock.Mock(),
            use_critic=False,
            train_dataloader=loader,
            total_training_steps=2 * len(loader),
        )
        trainer._load_checkpoint()
