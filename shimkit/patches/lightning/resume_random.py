"""Lightning and Fabric save no random state, so dropout takes another course after a resume.

The state travels with each rank's position in the data, which `lightning-resume-position` and
`lightning-fabric-resume` save. This patch tells them to add it, and restores it.
"""

from typing import Any
from weakref import WeakKeyDictionary

from shimkit._streams.loader_state import Position, is_loader_state, saved_position
from shimkit._streams.pipeline import State
from shimkit._streams.random_state import capture_random_state, restore_random_state
from shimkit.patches.lightning._packages import TRAINER, wraps_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-resume-random",
    topic="resume",
    symptom="A resumed Lightning or Fabric job ends with other weights, even on the same rows.",
    cause="The checkpoint holds no state of the random generators.",
    cure="Saves and restores each rank's, in jobs with a StatefulDataLoader.",
    window=Window("2.2.0"),
    opt_in=True,
    group="exact-resume",
    needs=("datasets", "torch", "torchdata"),
)

_to_restore: WeakKeyDictionary[Any, State] = WeakKeyDictionary()  # By the trainer.


def with_random_state(position: Position, job: Any) -> Position:
    if not PATCH.is_applied:
        return position
    return position | {"random": _to_restore.get(job) or capture_random_state()}


def restore_from(position: Position) -> None:
    if PATCH.is_applied and "random" in position:
        restore_random_state(position["random"])


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.on_load_checkpoint")
def note_random_state(upstream: Upstream, self: Any, state_dict: Any) -> Any:
    trainer = self.trainer
    _to_restore.pop(trainer, None)
    for state in filter(is_loader_state, state_dict.get("combined_loader", [])):
        position = saved_position(state, trainer.global_rank, trainer.world_size)
        if position and "random" in position:
            _to_restore[trainer] = position["random"]
    return upstream(self, state_dict)


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.on_advance_start")
def restore_between_epochs(upstream: Upstream, self: Any) -> Any:
    if not self.epoch_loop.restarting and (state := _to_restore.pop(self.trainer, None)):
        restore_random_state(state)
    return upstream(self)


@wraps_in(TRAINER, PATCH, "loops.training_epoch_loop", "_TrainingEpochLoop.on_run_start")
def restore_inside_an_epoch(upstream: Upstream, self: Any, data_fetcher: Any) -> Any:
    result = upstream(self, data_fetcher)
    if state := _to_restore.pop(self.trainer, None):
        restore_random_state(state)
    return result


@PATCH.reproducer
def compare_draws() -> Seen:
    from shimkit._rigs.lightning_job import fit_and_resume

    whole, rest = fit_and_resume(saved_at=3)
    uninterrupted, resumed = whole[3].draw, rest[0].draw
    text = f"step 4 draws {resumed:.4f}, and {uninterrupted:.4f} in the uninterrupted job"
    return Seen(resumed != uninterrupted, text)
