"""torchtitan saves no random state, so dropout or noise takes another course after a resume.

The state travels in each rank's loader state, beside what `torchtitan-resume-settings` puts there.
This patch tells that one to add it, and restores it.
"""

from typing import Any

from shimkit._streams.loader_passes import NO_PEEK, follow_resumed_passes, resume_from
from shimkit._streams.loader_state import Position
from shimkit._streams.random_state import capture_random_state, restore_random_state
from shimkit.patching import Patch, Seen, Window

PATCH = Patch(
    "torchtitan-resume-random",
    topic="resume",
    symptom="A resumed job whose model draws random numbers ends with other weights.",
    cause="The checkpoint holds no state of the random generators.",
    cure="Saves and restores each rank's, in jobs without tensor, pipeline or context parallelism.",
    window=Window("0.1.0", "0.3.0", fault_is_older=True),
    opt_in=True,
    group="exact-resume",
    needs=("datasets", "torch", "torchdata"),
)

follow_resumed_passes(PATCH)  # So that the resumed pass's iterator draws no seed.


def with_random_state(loader: Any, position: Position) -> Position:
    import torch.distributed as dist

    # With model parallelism, ranks that have their own random states share one loader state.
    has_own_state = not dist.is_initialized() or dist.get_world_size() == loader.dp_world_size
    if PATCH.is_applied and has_own_state:
        return position | {"random": capture_random_state()}
    return position


def restore_from(loader: Any, position: Position) -> None:
    if PATCH.is_applied and "random" in position:
        restore_random_state(position["random"])
        resume_from(loader, Position(state=loader.next_iter_state, skip=0), peek=NO_PEEK)


@PATCH.reproducer
def compare_draws() -> Seen:
    from shimkit._rigs.torchtitan_resume import draws_around_a_resume

    uninterrupted, resumed = draws_around_a_resume()
    text = f"the next step draws {resumed:.4f}, and {uninterrupted:.4f} in the uninterrupted job"
    return Seen(resumed != uninterrupted, text)
