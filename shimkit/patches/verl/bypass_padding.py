from typing import Any

from shimkit.patches.verl._absent import ABSENT, all_absent
from shimkit.patches.verl._rollout import CORRECT, MODULE, NORMALISE, named_options
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "verl-bypass-padding",
    topic="metrics",
    symptom="PPO in bypass_mode aborts with ValueError on a micro-batch of only padding.",
    cause="Rollout correction refuses a mask without tokens.",
    cure="Returns zero weights and absent metrics, so that the loss is zero.",
    window=Window("0.7.1", fault_is_older=True),
)


@PATCH.wraps(MODULE, CORRECT)
def correct_nothing(
    upstream: Upstream,
    old_log_prob: Any,
    rollout_log_prob: Any,
    response_mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    try:
        return upstream(old_log_prob, rollout_log_prob, response_mask, *args, **kwargs)
    except ValueError:
        if response_mask.any():
            raise
    import torch
    from verl.utils.torch_functional import distributed_masked_mean

    options = named_options(args, kwargs)
    # One token a row, to learn the metrics' names. The responses may have no length at all.
    shape = (len(response_mask), 1)
    log_probs = old_log_prob.new_zeros(shape), rollout_log_prob.new_zeros(shape)
    options_without_collective = options | {NORMALISE: False}
    weights, _, metrics = upstream(
        *log_probs, response_mask.new_ones(shape), **options_without_collective
    )
    metrics = all_absent(metrics)
    if weights is not None:
        zeros = weights.batch["rollout_is_weights"].new_zeros(response_mask.shape)
        weights.batch["rollout_is_weights"] = zeros
        if options.get(NORMALISE):
            metrics["rollout_corr/rollout_is_batch_norm_factor"] = ABSENT
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                distributed_masked_mean(zeros, zeros)  # The peers are in this collective already.
    return weights, response_mask.clone(), metrics


@PATCH.reproducer
def bypass_only_padding() -> Seen:
    from verl.workers.utils import losses

    from shimkit._rigs import verl_samples
    from shimkit._rigs.reproducing import crash_or, judge

    def attempt() -> Seen:
        data = verl_samples.batch([verl_samples.PADDING], batch_num_tokens=3)
        output = verl_samples.forward(verl_samples.weights(), data)
        loss = abs(
            losses.ppo_loss(verl_samples.actor_config("bypass_mode"), output, data)[0].item()
        )
        return judge(loss, healthy=0, faulty=False, text=f"loss {loss}")

    return crash_or(attempt, ValueError, "at least one valid token")
