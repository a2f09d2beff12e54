import functools
from collections.abc import Callable
from typing import Any

from shimkit._metrics.host_copy import start_host_copy
from shimkit.patches.verl._absent import all_absent, is_sum
from shimkit.patches.verl._padding import flat
from shimkit.patching import Patch, Seen, Upstream, Window

_LOSSES = "verl.workers.utils.losses"
_ALGORITHMS = "verl.trainer.ppo.core_algos"

PATCH = Patch(
    "verl-loss-metrics",
    topic="metrics",
    symptom="Wholly masked micro-batches dilute ppo_kl, the clip fractions and critic/vpred_mean.",
    cause="A mean over no tokens is reported as zero.",
    cure="Reports such a micro-batch's metrics as absent. The loss stays as it is.",
    window=Window("0.7.1", fault_is_older=True),
    requires=("verl-metric-aggregation",),  # Nothing else can read the placeholder.
)


@PATCH.wraps(_LOSSES, "ppo_loss")
@PATCH.wraps(_LOSSES, "value_loss")
def observe_nothing(
    upstream: Upstream, config: Any, model_output: Any, data: Any, *args: Any, **kwargs: Any
) -> Any:
    run = functools.partial(upstream, config, model_output, data, *args, **kwargs)
    return _absent_without_tokens(run, data["response_mask"])


# In bypass mode, these get the mask that rejection sampling has left.
@PATCH.wraps(_ALGORITHMS, "compute_policy_loss_vanilla")
@PATCH.wraps(_ALGORITHMS, "compute_policy_loss_reinforce")
def observe_nothing_after_rejection(upstream: Upstream, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(upstream, *args, **kwargs)
    policy_loss = getattr(kwargs.get("config"), "policy_loss", None)
    if getattr(policy_loss, "loss_mode", None) != "bypass_mode" or "response_mask" not in kwargs:
        return run()  # The caller is a user's own loss, which may go on to compute with a metric.
    return _absent_without_tokens(run, kwargs["response_mask"])


def _absent_without_tokens(run_loss: Callable[[], Any], mask: Any) -> Any:
    has_tokens = flat(mask).any()
    surely_has_tokens = start_host_copy(has_tokens)
    loss, metrics = run_loss()
    # Only a micro-batch that seems to be padding pays for asking the device.
    if surely_has_tokens() or has_tokens:
        return loss, metrics
    # A sum is not diluted, and a user's own loss may have a term that needs no token.
    return loss, all_absent(metrics) | {key: sums for key, sums in metrics.items() if is_sum(sums)}


@PATCH.reproducer
def add_a_padding_micro_batch() -> Seen:
    from verl.utils.metric import Metric
    from verl.workers.utils import losses

    from shimkit._rigs import verl_samples
    from shimkit._rigs.reproducing import judge

    def mean_kl(micro_batches: list[int]) -> float:
        observed = Metric("mean")
        for sample in micro_batches:
            data = verl_samples.batch([sample], batch_num_tokens=3)
            output = verl_samples.forward(verl_samples.weights(), data)
            _, metrics = losses.ppo_loss(verl_samples.actor_config(), output, data)
            observed.append(metrics["actor/ppo_kl"])
        return float(observed.aggregate())

    real, padded = mean_kl([0]), mean_kl([0, verl_samples.PADDING])
    text = f"ppo_kl is {real:.3f}, and {padded:.3f} with a padding micro-batch"
    return judge(padded, healthy=real, faulty=padded == real / 2, text=text)
