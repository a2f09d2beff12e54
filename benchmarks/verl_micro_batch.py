"""A verl micro-batch on CPU: a small language model, verl's real loss, and the backward pass.

A real model on a GPU takes far longer beside the same overhead, so this is an upper bound.
"""

import functools
from typing import Any

import torch
from verl.trainer.distillation import losses

from measure import cpu_time, defaults, ratio, report, switching
from shimkit.patches.verl import _samples

WIDTH = 256


def main() -> None:
    layers = [torch.nn.TransformerEncoderLayer(WIDTH, 4, batch_first=True) for _ in range(4)]
    embedding = torch.nn.Embedding(_samples.VOCABULARY, WIDTH)
    model = torch.nn.Sequential(embedding, *layers, torch.nn.Linear(WIDTH, _samples.VOCABULARY))
    data, config = _samples.batch(range(8)), _samples.actor_config()
    tokens, distillation = torch.arange(_samples.VOCABULARY), _samples.distillation_config()

    def micro_batches(name: str, with_model: bool, **options: Any) -> None:
        for _ in range(5):
            output = _samples.forward(model(tokens) if with_model else _samples.weights(), data)
            loss, _ = getattr(losses, name)(config, model_output=output, data=data, **options)
            loss.backward()

    for name, options in (
        ("ppo_loss", {}),
        ("distillation_ppo_loss", {"distillation_config": distillation}),
    ):
        for with_model, label, goal in (
            (True, "micro-batch", "<= 1.02"),
            (False, "loss alone", ""),
        ):
            work = functools.partial(micro_batches, name, with_model, **options)
            costs = switching(defaults(), functools.partial(cpu_time, work))
            report(f"verl {label}: {name}", ratio(*costs, 61), goal)


if __name__ == "__main__":
    main()
