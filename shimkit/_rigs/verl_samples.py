"""Small real verl batches and configs, for the reproducers and the tests.

A sample is a number, which seeds its values. `PADDING` has a mask of zeros, and `NO_RESPONSE` has
a response of length zero.
"""

from collections.abc import Sequence
from typing import Any

PADDING, NO_RESPONSE = -1, -2
VOCABULARY, TOP_K, PROMPT, RESPONSE = 8, 3, 2, 3


def _sample(seed: int) -> dict[str, Any]:
    import torch

    if seed == NO_RESPONSE:
        # What is left of each tensor is the part that covers the prompt.
        return {
            name: tensor if name == "prompts" else tensor[:-RESPONSE]
            for name, tensor in _sample(PADDING).items()
        }
    generator = torch.Generator().manual_seed(seed + 1)

    def noise(*shape: int) -> Any:
        return torch.rand(shape, generator=generator)

    ids = torch.randint(VOCABULARY, (PROMPT + RESPONSE,), generator=generator)
    teacher = noise(PROMPT + RESPONSE, VOCABULARY).log_softmax(-1).topk(TOP_K)
    mask = (torch.arange(RESPONSE) < (0 if seed == PADDING else RESPONSE - seed % 2)).long()
    per_token = ("advantages", "returns", "values", "sum_pi_squared", "token_level_scores")
    log_probs = ("old_log_probs", "rollout_log_probs", "ref_log_prob")
    return {
        "input_ids": ids,
        "prompts": ids[:PROMPT],
        "responses": ids[PROMPT:],
        "attention_mask": torch.ones_like(ids),
        "response_mask": mask,
        "loss_mask": torch.cat([torch.zeros_like(ids[:PROMPT]), mask]),
        "teacher_ids": teacher.indices,
        "teacher_logprobs": teacher.values,
        "token_level_rewards": noise(RESPONSE),
        **{name: noise(RESPONSE) for name in per_token},
        **{name: -1.5 - noise(RESPONSE) for name in log_probs},
    }


def batch(
    samples: Sequence[int], *, nested: bool = False, top_k: bool = False, **counts: Any
) -> Any:
    """Return a `TensorDict` as a worker holds it. `counts` overrides those of a lone batch."""
    import torch
    from verl.utils import tensordict_utils

    rows = [_sample(seed) for seed in samples]
    for row in rows if not top_k else ():
        row["teacher_logprobs"] = row["teacher_logprobs"][:, :1]
    always_nested = ("input_ids", "loss_mask", "teacher_ids", "teacher_logprobs")

    def join(name: str) -> Any:
        parts = [row[name] for row in rows]
        if nested or name in always_nested:
            return torch.nested.as_nested_tensor(parts, layout=torch.jagged)
        return torch.stack(parts)

    tokens = sum(int(row["response_mask"].sum()) for row in rows)
    own_counts = {"dp_size": 1, "batch_num_tokens": tokens, "global_batch_size": len(rows)}
    return tensordict_utils.get_tensordict(
        {name: join(name) for name in rows[0]}, own_counts | counts
    )


def proto(samples: Sequence[int]) -> Any:
    """Return a `DataProto` as the trainer holds it."""
    import torch
    from verl import DataProto

    rows = [_sample(seed) for seed in samples]
    return DataProto.from_dict({name: torch.stack([row[name] for row in rows]) for name in rows[0]})


def weights() -> Any:
    """Return the model: a table of next-token logits."""
    import torch

    generator = torch.Generator().manual_seed(0)
    return torch.rand(VOCABULARY, VOCABULARY, generator=generator).requires_grad_()


def forward(model: Any, data: Any, top_k_loss: Any = None) -> dict[str, Any]:
    """Return a model's output. As in the engine, a top-k loss is first called on the logits."""
    import torch

    ids = data["input_ids"]
    logits = model[ids.values()]
    next_ids = ids.values().roll(-1).unsqueeze(-1)
    output = {
        "log_probs": logits.log_softmax(-1).gather(-1, next_ids)[:, 0],
        "values": logits[:, 0],
    }
    if top_k_loss:
        output |= {k: v[0] for k, v in top_k_loss(student_logits=logits[None], data=data).items()}
    return {k: torch.nested.nested_tensor_from_jagged(v, ids.offsets()) for k, v in output.items()}


def actor_config(loss_mode: str = "vanilla", correction: Any = None, **options: Any) -> Any:
    from verl.trainer.config.algorithm import RolloutCorrectionConfig
    from verl.workers.config import ActorConfig, PolicyLossConfig

    corrected = RolloutCorrectionConfig(**correction or {})
    policy_loss = PolicyLossConfig(loss_mode=loss_mode, rollout_correction=corrected)
    return ActorConfig(
        strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, policy_loss=policy_loss, **options
    )


def distillation_config(loss_mode: str = "k3", **options: Any) -> Any:
    from verl.workers.config import DistillationConfig, DistillationLossConfig

    loss = DistillationLossConfig(loss_mode=loss_mode, topk=TOP_K, **options)
    return DistillationConfig(distillation_loss=loss)
