"""A verl micro-batch on CPU: a small language model, verl's real loss, and the backward pass.

A real model on a GPU takes far longer beside the same overhead, so this is an upper bound.
"""

import functools
from typing import Any

import torch
from verl.trainer.distillation import losses

from measure import cpu_time, defaults, ratio, report, switching
from shimkit._rigs import verl_samples

WIDTH = 256


def main() -> None:
    layers = [torch.nn.TransformerEncoderLayer(WIDTH, 4, batch_first=True) for _ in range(4)]
    embedding = torch.nn.Embedding(verl_samples.VOCABULARY, WIDTH)
    model = torch.nn.Sequential(embedding, *layers, torch.nn.Linear(WIDTH, verl_samples.VOCABULARY))
    data, config = verl_samples.batch(range(8)), verl_samples.actor_config()
    tokens, distillation = torch.arange(verl_samples.VOCABULARY), verl_samples.distillation_config()

    def micro_batches(name: str, with_model: bool, **options: Any) -> None:
        for _ in range(5):
            output = verl_samples.forward(
                model(tokens) if with_model else verl_samples.weights(), data
            )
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
