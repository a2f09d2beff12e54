"""Lightning loads its loaders' states as it sets them up, and only then.

`trainer.estimated_stepping_batches` sets them up, and is usually read in `configure_optimizers`,
before the loops' part of a checkpoint has been loaded.
"""

from typing import Any
from weakref import WeakSet

from shimkit._loaders.exchange import from_all_ranks
from shimkit._loaders.protocols import is_plain
from shimkit._loaders.tracker import track
from shimkit.patches.lightning._adapter import (
    begin_a_pass_to_drop,
    can_start_again,
    over_own_streams,
    training_loaders,
)
from shimkit.patches.lightning._packages import TRAINER, wraps_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-resume-early-setup",
    topic="resume",
    symptom="A job that reads trainer.estimated_stepping_batches starts its data over on a resume.",
    cause="That sets the loaders up before the checkpoint's states for them have been read.",
    cure="Loads the states when training starts, and begins the pass again. The ranks agree on "
    "that where they meet anyway.",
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
    waits = any(fit_loop._data_fetcher is self for fit_loop in _about_to_resume)
    return begin_a_pass_to_drop(upstream, self) if waits else upstream(self)


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.on_load_checkpoint")
def note_the_load(upstream: Upstream, self: Any, state_dict: Any) -> Any:
    _about_to_resume.discard(self)
    _have_loaded.add(self)
    return upstream(self, state_dict)


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.setup_data")
def load_late(upstream: Upstream, self: Any) -> Any:
    is_missed = self in _have_loaded and training_loaders(self) and not self._should_reload_train_dl
    _have_loaded.discard(self)
    result = upstream(self)  # First, or the new counters would bring a reload forward.
    if is_missed and self._data_fetcher is not None:
        _load_and_start_again(self)
    return result


def _load_and_start_again(fit_loop: Any) -> None:
    plain = [loader for loader in training_loaders(fit_loop) if is_plain(loader)]
    begun = [(loader, track(loader).current) for loader in plain if not can_start_again(loader)]
    had_states = bool(fit_loop._combined_loader_states_to_load)
    fit_loop._load_combined_loader_states()  # This may reopen a stopped epoch.
    has_waited = fit_loop.trainer.ckpt_path and over_own_streams(training_loaders(fit_loop))
    # A dataset that has gone on from its own saved place would lose the batch fetched ahead.
    loses_nothing = all(
        this and (saved := track(x).loaded) and this.first_batch in (None, saved.first_batch)
        for x, this in begun
    )
    has_positions = any(track(loader).loaded for loader in plain)
    if (
        has_waited
        or (had_states and fit_loop.restarting)
        or all(from_all_ranks(has_positions and loses_nothing))
    ):
        iter(fit_loop._data_fetcher)
    else:
        for loader in plain:
            track(loader).resume(None)


@PATCH.reproducer
def estimate_the_steps() -> Seen:
    from shimkit._rigs.lightning_job import fit_and_resume

    row = fit_and_resume(saved_at=3, estimates_steps=True)[1][0].row
    return Seen(row == 0, f"resumed at step 3, it trains on row {row}")
