"""Runs the real `fit` of verl's SFT trainer for one step, on the CPU worker of `verl_worker`."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

from shimkit._rigs import verl_samples
from shimkit._rigs.verl_worker import cpu_worker, in_a_process_group


def validation_losses(*validation_sets: Sequence[int]) -> list[float]:
    """Return the val/loss that is logged for each set. Each sample is a batch."""
    import verl.trainer.sft_trainer  # noqa: F401

    losses: list[float] = in_a_process_group(lambda _: list(map(_fit, validation_sets)), 1)[0]
    return losses


def _fit(samples: Sequence[int]) -> float:
    from omegaconf import OmegaConf
    from verl.trainer import sft_trainer
    from verl.utils.logger import LocalLogger
    from verl.workers.utils import losses

    def batch(sample: int) -> dict[str, Any]:
        return {key: verl_samples.batch([sample])[key] for key in ("input_ids", "loss_mask")}

    worker = cpu_worker(functools.partial(losses.sft_loss, config=None), gradients=[])
    worker.step_profile = int
    sizes = {"use_dynamic_bsz": False, "max_token_len_per_gpu": 9, "micro_batch_size_per_gpu": 1}
    config = {
        "trainer": {"project_name": "", "experiment_name": "", "logger": "console"},
        "model": {"use_remove_padding": True},
        "data": {"pad_mode": "no_padding", **sizes},
    }
    trainer = object.__new__(sft_trainer.SFTTrainer)
    vars(trainer).update(
        dict.fromkeys(("rank", "resume_global_step", "start_profile_step", "end_profile_step"), 0),
        **dict.fromkeys(("total_training_steps", "steps_per_epoch", "global_batch_size"), 1),
        test_freq=1,
        save_freq=1,
        config=OmegaConf.merge(config, {"trainer": {"total_epochs": 1}}),
        device_name="cpu",
        training_client=worker,
        engine=worker.engine,
        model_config=SimpleNamespace(tokenizer=SimpleNamespace(pad_token_id=0)),
        ckpt_handler=mock.Mock(),
        train_sampler=mock.Mock(),
        train_dataloader=[batch(0)],
        val_dataloader=list(map(batch, samples)),
    )
    gpu_only = dict.fromkeys(("aggressive_empty_cache", "log_gpu_memory_usage"), mock.Mock())
    with mock.patch.dict(vars(sft_trainer), gpu_only), mock.patch.object(LocalLogger, "log") as log:
        trainer.fit()
    return float(log.call_args.kwargs["data"]["val/loss"])
