"""Lightning and Fabric save no random state, so dropout takes another course after a resume.

The state travels with each rank's position in the data, which `lightning-resume-position` and
`lightning-fabric-resume` save.
"""

from typing import Any
from weakref import WeakKeyDictionary

from shimkit._loaders.formats import read_entry
from shimkit._loaders.position import KEY, positions_in
from shimkit._loaders.torchdata_state import is_loader_state
from shimkit._loaders.tracker import track
from shimkit._state.random_state import capture_random_state, restore_random_state
from shimkit._streams.pipeline import State
from shimkit.patches.lightning._adapter import (
    WAY_ROUND,
    can_have_a_position,
    loaders_in,
    training_loaders,
)
from shimkit.patches.lightning._packages import FABRIC, TRAINER, wraps_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-resume-random",
    topic="resume",
    symptom="A resumed Lightning or Fabric job ends with other weights, even on the same rows.",
    cause="The checkpoint holds no state of the random generators.",
    cure="Saves and restores each rank's, with its position in the data.",
    window=Window("2.2.0"),
    opt_in=True,
    group="exact-resume",
    requires=("lightning-resume-position",),
    needs=("datasets", "torch", "torchdata"),
)

_to_restore: WeakKeyDictionary[Any, State] = WeakKeyDictionary()  # By the trainer.


def _add_to_positions(loaders: list[Any], job: Any) -> None:
    state = _to_restore.get(job) or capture_random_state(job.strategy.root_device)
    for loader in loaders[:1]:
        track(loader).extras[PATCH.id] = state


def _restore(trainer: Any) -> None:
    if state := _to_restore.pop(trainer, None):
        restore_random_state(state, trainer.strategy.root_device)


@wraps_in(
    TRAINER,
    PATCH,
    "loops.fit_loop",
    "_FitLoop.on_save_checkpoint",
    outside=("lightning-resume-position",),
)
def save_random_state(upstream: Upstream, self: Any) -> Any:
    loaders = [x for x in training_loaders(self) if can_have_a_position(x)]
    _add_to_positions(loaders, self.trainer)
    return upstream(self)


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.on_load_checkpoint")
def note_random_state(upstream: Upstream, self: Any, state_dict: Any) -> Any:
    _to_restore.pop(self.trainer, None)
    states = filter(is_loader_state, state_dict.get("combined_loader", []))
    for saved in [*state_dict.get(KEY, {}).values(), *(s[KEY] for s in states if KEY in s)]:
        for position in positions_in(read_entry(saved, WAY_ROUND)):
            if position.process == self.trainer.global_rank and PATCH.id in position.extras:
                _to_restore[self.trainer] = position.extras[PATCH.id]
    return upstream(self, state_dict)


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.on_advance_start")
def restore_between_epochs(upstream: Upstream, self: Any) -> Any:
    if not self.epoch_loop.restarting:
        _restore(self.trainer)
    return upstream(self)


@wraps_in(TRAINER, PATCH, "loops.training_epoch_loop", "_TrainingEpochLoop.on_run_start")
def restore_inside_an_epoch(upstream: Upstream, self: Any, data_fetcher: Any) -> Any:
    result = upstream(self, data_fetcher)
    _restore(self.trainer)
    return result


@wraps_in(FABRIC, PATCH, "fabric", "Fabric.save", outside=("lightning-fabric-resume",))
def save_in_fabric(upstream: Upstream, self: Any, path: Any, state: Any, *a: Any, **k: Any) -> Any:
    _add_to_positions(list(loaders_in(state).values()), self)
    return upstream(self, path, state, *a, **k)


@wraps_in(FABRIC, PATCH, "fabric", "Fabric.load", outside=("lightning-fabric-resume",))
def load_in_fabric(
    upstream: Upstream, self: Any, path: Any, state: Any = None, *args: Any, **kwargs: Any
) -> Any:
    trackers = {tracker: tracker.source for tracker in map(track, loaders_in(state).values())}
    rest = upstream(self, path, state, *args, **kwargs)
    for tracker, earlier in trackers.items():
        own = tracker.source is not earlier and tracker.loaded
        if own and own.process == self.global_rank and PATCH.id in own.extras:
            restore_random_state(own.extras[PATCH.id], self.strategy.root_device)
    return rest


@PATCH.reproducer
def compare_draws() -> Seen:
    from shimkit._rigs.lightning_job import fit_and_resume

    whole, rest = fit_and_resume(saved_at=3)
    uninterrupted, resumed = whole[3].draw, rest[0].draw
    text = f"step 4 draws {resumed:.4f}, and {uninterrupted:.4f} in the uninterrupted job"
    return Seen(resumed != uninterrupted, text)
