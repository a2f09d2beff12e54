"""torchtitan saves no random state, so dropout or noise takes another course after a resume.

The state travels in each rank's loader state, beside what `torchtitan-resume-settings` puts there.
"""

from typing import Any

from shimkit._loaders.tracker import track
from shimkit._state.random_state import capture_random_state, restore_random_state
from shimkit.patches.torchtitan._datasets import LOADER
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "torchtitan-resume-random",
    topic="resume",
    symptom="A resumed job whose model draws random numbers ends with other weights.",
    cause="The checkpoint holds no state of the random generators.",
    cure="Saves and restores each rank's, in jobs without tensor, pipeline or context parallelism.",
    window=Window("0.1.0", "0.3.0", fault_is_older=True),
    opt_in=True,
    group="exact-resume",
    requires=("torchtitan-resume-settings",),
    needs=("datasets", "torch", "torchdata"),
)

_ORDER = ("torchtitan-resume-settings",)


def _device() -> Any:
    import torch
    from torch._utils import _get_available_device_type  # As torchtitan picks its own.

    return torch.device(_get_available_device_type() or "cpu")


@PATCH.wraps(LOADER, "ParallelAwareDataloader.state_dict", outside=_ORDER)
def add_random_state(upstream: Upstream, self: Any) -> Any:
    import torch.distributed as dist

    # With model parallelism, ranks that have their own random states share one loader state.
    if not dist.is_initialized() or dist.get_world_size() == self.dp_world_size:
        track(self).extras[PATCH.id] = capture_random_state(_device())
    return upstream(self)


@PATCH.wraps(LOADER, "ParallelAwareDataloader.load_state_dict", outside=_ORDER)
def restore(upstream: Upstream, self: Any, state_dict: dict[str, Any]) -> Any:
    track(self).extras.pop(PATCH.id, None)
    result = upstream(self, state_dict)
    if state := track(self).extras.pop(PATCH.id, None):
        restore_random_state(state, _device())
    return result


@PATCH.reproducer
def compare_draws() -> Seen:
    from shimkit._rigs.torchtitan_resume import draws_around_a_resume

    uninterrupted, resumed = draws_around_a_resume()
    text = f"the next step draws {resumed:.4f}, and {uninterrupted:.4f} in the uninterrupted job"
    return Seen(resumed != uninterrupted, text)
