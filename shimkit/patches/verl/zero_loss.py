import math
from typing import Any

from shimkit.patches.verl._padding import dividing_by_one
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "verl-zero-loss",
    topic="metrics",
    symptom="A mini-batch of only padding gives a NaN loss. Up to 0.8.0, one such "
    "micro-batch does so in the critic.",
    cause="The sum over no tokens is divided by their number.",
    cure="Divides by one instead of zero, so that the loss is zero.",
    window=Window("0.7.1", fault_is_older=True),
)


@PATCH.wraps("verl.trainer.ppo.core_algos", "agg_loss")
def never_divide_by_zero(
    upstream: Upstream,
    loss_mat: Any,
    loss_mask: Any,
    loss_agg_mode: str,
    dp_size: int = 1,
    batch_num_tokens: Any = None,
    global_batch_size: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # Where upstream would count for itself, count here, on the device.
    if dp_size == 1 and loss_agg_mode == "token-mean" and batch_num_tokens is None:
        batch_num_tokens = loss_mask.sum()
    if dp_size == 1 and loss_agg_mode.startswith("seq-mean") and global_batch_size is None:
        global_batch_size = (loss_mask.sum(-1) > 0).float().sum()
    counts = [n if n is None else n + (n == 0) for n in (batch_num_tokens, global_batch_size)]
    return upstream(loss_mat, loss_mask, loss_agg_mode, dp_size, *counts, *args, **kwargs)


@PATCH.wraps("verl.workers.utils.losses", "sft_loss")
def supervise_nothing(
    upstream: Upstream, config: Any, model_output: Any, data: Any, *args: Any, **kwargs: Any
) -> Any:
    return upstream(config, model_output, dividing_by_one(data), *args, **kwargs)


@PATCH.reproducer
def train_on_only_padding() -> Seen:
    from verl.workers.utils import losses

    from shimkit._rigs import verl_samples
    from shimkit._rigs.reproducing import judge

    data, config = verl_samples.batch([verl_samples.PADDING]), verl_samples.actor_config()
    output = verl_samples.forward(verl_samples.weights(), data)
    got = [abs(loss(config, output, data)[0].item()) for loss in (losses.ppo_loss, losses.sft_loss)]
    text = "PPO loss {}, SFT loss {}".format(*got)
    return judge(got, healthy=[0, 0], faulty=any(map(math.isnan, got)), text=text)
