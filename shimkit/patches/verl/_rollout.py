"""The interface of verl's rollout correction, which two patches wrap."""

from typing import Any

MODULE = "verl.trainer.ppo.rollout_corr_helper"
CORRECT = "compute_rollout_correction_and_rejection_mask"
NORMALISE = "rollout_is_batch_normalize"  # With this option, a call is a collective.


def named_options(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Name the arguments that follow the three tensors."""
    names = ("rollout_is", "rollout_is_threshold", NORMALISE, "rollout_rs", "rollout_rs_threshold")
    return dict(zip(names, args, strict=False)) | kwargs
