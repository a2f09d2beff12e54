"""Padding rows steer the adaptive KL coefficient, and so the rewards of later steps."""

from typing import Any

from shimkit.patches.verl._absent import ABSENT
from shimkit.patches.verl._padding import only_rows, rows_with_tokens
from shimkit.patching import Patch, Seen, Upstream, Window, is_applied

PATCH = Patch(
    "verl-kl-coefficient",
    topic="metrics",
    symptom="With use_kl_in_reward, padding rows dilute reward_kl_penalty and move the adaptive KL "
    "coefficient, which changes training.",
    cause="apply_kl_penalty averages a KL of zero in for each row without tokens, and tells the "
    "controller that it has seen that many more samples.",
    cure="Updates the controller, and the metric, from the rows that have tokens. This step's "
    "rewards stay as they are.",
    window=Window("0.7.1", fault_is_older=True),
    needs=("torchdata",),
)


@PATCH.wraps("verl.trainer.ppo.ray_trainer", "apply_kl_penalty")
def steer_by_real_rows(
    upstream: Upstream, data: Any, kl_ctrl: Any, *args: Any, **kwargs: Any
) -> Any:
    # This runs in the trainer, on the host.
    real = rows_with_tokens(data.batch["response_mask"])
    if real.all():
        return upstream(data, kl_ctrl, *args, **kwargs)
    data, metrics = upstream(data, _FrozenController(kl_ctrl.value), *args, **kwargs)
    if real.any():
        _, metrics = upstream(only_rows(data, real), kl_ctrl, *args, **kwargs)
    elif is_applied("verl-metric-aggregation"):
        metrics["actor/reward_kl_penalty"] = ABSENT
    return data, metrics


class _FrozenController:
    """Has the coefficient for this step's rewards, and learns nothing from them."""

    def __init__(self, value: float) -> None:
        self.value = value

    def update(self, current_kl: float, n_steps: int) -> None:
        pass


@PATCH.reproducer
def add_two_padding_rows() -> Seen:
    from verl.trainer.ppo import core_algos, ray_trainer

    from shimkit._rigs import verl_samples
    from shimkit._rigs.reproducing import judge

    def next_coefficient(samples: list[int]) -> float:
        controller = core_algos.AdaptiveKLController(0.1, target_kl=0.01, horizon=10)
        ray_trainer.apply_kl_penalty(verl_samples.proto(samples), controller, "abs")
        return float(controller.value)

    real, padded = next_coefficient([0, 1]), next_coefficient([0, 1, *[verl_samples.PADDING] * 2])
    text = f"the KL coefficient becomes {real:.3f}, and {padded:.3f} with two padding rows"
    return judge(padded, healthy=real, faulty=padded > real, text=text)
