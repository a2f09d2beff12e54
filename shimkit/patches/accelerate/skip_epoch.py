from typing import Any

from shimkit._loaders.prepared import MODULE
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "accelerate-skip-epoch",
    topic="resume",
    symptom="After set_epoch(2), skip_first_batches gives the rest of epoch 0's order.",
    cause="The loader that it makes starts in epoch 0, and sets that on the sampler or stream.",
    cure="Gives the new loader the epoch of the old one.",
    window=Window("1.0.0", "1.14.0", fixed="1.15.0", fault_is_older=True),
    upstream="https://github.com/huggingface/accelerate/pull/4071",
    needs=("torch",),
)


@PATCH.wraps(MODULE, "skip_first_batches")
def keep_the_epoch(upstream: Upstream, dataloader: Any, num_batches: int = 0) -> Any:
    rest = upstream(dataloader, num_batches)
    if hasattr(dataloader, "iteration") and hasattr(rest, "iteration"):
        rest.iteration = dataloader.iteration
    return rest


@PATCH.reproducer
def skip_in_a_later_epoch() -> Seen:
    from shimkit._rigs.accelerate_job import epoch_after_skip
    from shimkit._rigs.reproducing import judge

    epoch = epoch_after_skip(2)
    return judge(
        epoch, healthy=2, faulty=epoch == 0, text=f"set to epoch 2, it reads epoch {epoch}"
    )
