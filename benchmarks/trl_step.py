"""An SFT and a GRPO training step on CPU with a one-layer model, where overhead weighs the most."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import datasets
import transformers
import trl

from measure import cpu_time, defaults, ratio, report, switching
from shimkit._rigs import tiny_llama, trl_trainers

STEPS, BATCH, ROUNDS = 20, 4, 21
METRIC_PATCHES = "trl-masked-metrics,transformers-unlabelled-*"


def sft() -> Any:
    return trl_trainers.sft(
        range(STEPS * BATCH), per_device_train_batch_size=BATCH, logging_steps=STEPS
    )


def grpo() -> Any:
    options = tiny_llama.options(
        per_device_train_batch_size=BATCH,
        logging_steps=STEPS,
        num_generations=BATCH,
        max_completion_length=4,
    )
    trainer = trl.GRPOTrainer(
        model=tiny_llama.model(),
        reward_funcs=length,
        args=trl.GRPOConfig(**options),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["3 4"] * STEPS}),
        processing_class=trl_trainers.tokenizer(),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def length(completions: list[str], **_: Any) -> list[float]:
    return [float(len(each)) for each in completions]


def measure(name: str, make: Callable[[], Any]) -> None:
    for label, patches in (("metric patches", METRIC_PATCHES), ("all defaults", defaults())):
        costs = switching(patches, lambda: cpu_time(make().train))
        report(f"TRL {name} step: {label}", ratio(*costs, ROUNDS), "<= 1.02")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        measure("SFT", sft)
        measure("GRPO", grpo)
