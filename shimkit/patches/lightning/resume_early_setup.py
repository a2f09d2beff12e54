"""Lightning loads its loaders' states as it sets them up, and only then.

`trainer.estimated_stepping_batches` sets them up, and is usually read in `configure_optimizers`,
before the loops' part of a checkpoint has been loaded.
"""

from typing import Any
from weakref import WeakSet

from shimkit._loaders.tracker import is_tracked, track
from shimkit.patches.lightning._adapter import measure_only, training_loaders
from shimkit.patches.lightning._packages import TRAINER, wraps_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-resume-early-setup",
    topic="resume",
    symptom="A job that reads trainer.estimated_stepping_batches starts its data over on a resume.",
    cause="That sets the loaders up before the checkpoint's states for them have been read.",
    cure="Loads the states when training starts, and begins the pass only then.",
    window=Window("2.2.0"),
    needs=("datasets", "torch", "torchdata"),
)

_about_to_resume: WeakSet[Any] = WeakSet()  # Fit loops
_have_loaded: WeakSet[Any] = WeakSet()


@wraps_in(TRAINER, PATCH, "trainer.trainer", "Trainer._run")
def note_the_resume(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    (_about_to_resume.add if kwargs.get("ckpt_path") else _about_to_resume.discard)(self.fit_loop)
    return upstream(self, *args, **kwargs)


@wraps_in(TRAINER, PATCH, "loops.fetchers", "_PrefetchDataFetcher.__iter__")
def wait_for_the_checkpoint(upstream: Upstream, self: Any) -> Any:
    """A dataset that goes on where it was would lose the batch that is fetched ahead."""
    waits = any(fit_loop._data_fetcher is self for fit_loop in _about_to_resume)
    return measure_only(self) if waits else upstream(self)


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.on_load_checkpoint")
def note_the_load(upstream: Upstream, self: Any, state_dict: Any) -> Any:
    _have_loaded.add(self)
    return upstream(self, state_dict)


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.run")
def stop_waiting(upstream: Upstream, self: Any) -> Any:
    _about_to_resume.discard(self)
    return upstream(self)


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.setup_data")
def load_late(upstream: Upstream, self: Any) -> Any:
    is_kept = training_loaders(self) and not self._should_reload_train_dl
    is_missed = is_kept and self in _have_loaded
    _have_loaded.discard(self)
    result = upstream(self)
    if is_kept and (fetcher := self._data_fetcher) is not None:
        if is_missed:
            self._load_combined_loader_states()
        trackers = map(track, filter(is_tracked, training_loaders(self)))
        if fetcher.iterator is None or (is_missed and any(each.loaded for each in trackers)):
            iter(fetcher)
    return result


@PATCH.reproducer
def estimate_the_steps() -> Seen:
    from shimkit._rigs.lightning_job import fit_and_resume

    row = fit_and_resume(saved_at=3, estimates_steps=True)[1][0].row
    return Seen(row == 0, f"resumed at step 3, it trains on row {row}")
