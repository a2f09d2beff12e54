from typing import Any

from shimkit.patches.verl._absent import all_absent
from shimkit.patches.verl._padding import dividing_by_one, flat, replaced, with_one_token
from shimkit.patching import Patch, Seen, Upstream, Window

_LOSSES = "verl.trainer.distillation.losses"

PATCH = Patch(
    "verl-distillation-padding",
    topic="metrics",
    symptom='Distillation aborts with "min(): Expected reduction dim" on a micro-batch that holds '
    "only the padding added by batch balancing.",
    cause="The loss takes the minimum of its unmasked tokens, and there are none.",
    cure="Gives such a micro-batch a differentiable zero loss and absent metrics.",
    window=Window("0.8.0"),
    upstream="https://github.com/verl-project/verl/pull/7887",
)


@PATCH.wraps(_LOSSES, "distillation_loss")
def train_through_padding(
    upstream: Upstream, config: Any, distillation_config: Any, model_output: Any, data: Any
) -> Any:
    try:
        return upstream(config, distillation_config, model_output, data)
    except RuntimeError:
        # Only now: asking the mask first would be a device sync on every real micro-batch.
        if flat(data["response_mask"]).any():
            raise
    import torch

    data = _with_room_for_a_token(dividing_by_one(data))
    with_token = replaced(data, response_mask=with_one_token(data["response_mask"]))
    loss, metrics = upstream(config, distillation_config, model_output, with_token)
    # The graph stays, because the peers wait for this rank in their backward pass.
    return torch.where(torch.zeros_like(loss, dtype=torch.bool), loss, 0.0), all_absent(metrics)


def _with_room_for_a_token(data: Any) -> Any:
    """Pad the responses to a length of one, if all of them have none."""
    import torch

    if flat(data["response_mask"]).numel():
        return data
    per_token = ["response_mask", "old_log_probs", "rollout_is_weights"]
    fields: dict[str, Any] = {"max_response_len": 1}
    if not data["prompts"].is_nested:
        per_token.append("responses")
        fields["attention_mask"] = torch.nn.functional.pad(data["attention_mask"], (0, 1))
    for name in set(per_token).intersection(data.keys()):
        fields[name] = flat(data[name]).new_zeros(len(data), 1)
    return replaced(data, **fields)


@PATCH.wraps(_LOSSES, "distillation_ppo_loss")
def keep_the_previous_counts(
    upstream: Upstream,
    config: Any,
    distillation_config: Any,
    model_output: Any = None,
    data: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if model_output is None:  # The call that only turns logits into per-token losses.
        return upstream(config, distillation_config, model_output, data, *args, **kwargs)
    counts = dict(config.global_batch_info)
    loss, metrics = upstream(
        config, distillation_config, model_output, dividing_by_one(data), *args, **kwargs
    )
    if getattr(metrics.get("distillation/loss_min"), "values", True):
        return loss, metrics
    # 0.8.0 normalises a micro-batch with the counts that the one before left here.
    config.global_batch_info.clear()
    config.global_batch_info.update(counts)
    return loss, all_absent(metrics)


@PATCH.reproducer
def distil_only_padding() -> Seen:
    from verl.trainer.distillation import losses

    from shimkit._rigs import verl_samples
    from shimkit._rigs.reproducing import crash_or, judge

    def attempt() -> Seen:
        model, data = verl_samples.weights(), verl_samples.batch([verl_samples.PADDING])
        configs = verl_samples.actor_config(), verl_samples.distillation_config()
        loss, _ = losses.distillation_ppo_loss(*configs, verl_samples.forward(model, data), data)
        loss.backward()
        got = (abs(loss.item()), model.grad.norm().item())
        return judge(got, healthy=(0, 0), faulty=False, text="loss {}, gradient {}".format(*got))

    return crash_or(attempt, RuntimeError, "Expected reduction dim")
