"""Where in its epoch a checkpoint was saved, and the loop counters that say so to Lightning."""

from dataclasses import dataclass
from typing import Any

from shimkit._loaders.choosing import could_be_from
from shimkit._loaders.protocols import reads_a_stream
from shimkit._loaders.torchdata_state import FINISHED, workers_in
from shimkit.patches.lightning._adapter import (
    entry_in,
    is_for_another_layout,
    states_by_loader,
    training_loaders,
)
from shimkit.patches.lightning._saved_data import epoch_to_ask_in, in_checkpoint, outlines_of


@dataclass
class Restart:
    is_after_epoch: bool
    pass_is_over: bool  # Perhaps with the rest of the epoch still to come.
    step_is_unfinished: bool  # Saved in on_train_batch_end, before any validation.
    has_stepped: bool  # Saved after a step of this epoch.
    is_reopened: bool  # Upstream had run the hooks of this epoch's end.
    has_metrics: bool  # Those that were logged before the checkpoint.
    states_for_next_pass: list[Any]
    is_reloaded: bool  # For the next epoch. Any job then begins a pass twice.


def reopens_its_epoch(fit_loop: Any, goes_on: bool) -> bool:
    """Upstream also ends an epoch where it merely stops."""
    total, is_last = fit_loop.epoch_progress.total, fit_loop.epoch_loop.batch_progress.is_last_batch
    return goes_on and has_ended(total) and not (is_last or total.ready > total.started)


def has_ended(epochs: Any) -> bool:
    return bool(epochs.processed > epochs.completed or epochs.processed == epochs.started > 0)


def set_counters(
    fit_loop: Any, states: list[Any], stateful: list[Any], was_stopped: bool
) -> Restart:
    epochs, batches = fit_loop.epoch_progress, fit_loop.epoch_loop.batch_progress
    would_load = fit_loop.restarting
    step_is_unfinished = batches.current.processed > batches.current.completed
    if batches.current.ready > batches.current.processed:  # That batch will be read again.
        batches.total.reset_on_restart()
        batches.current.reset_on_restart()
        batches.is_last_batch = False
        fit_loop.epoch_loop._batches_that_stepped -= batches.current.completed > 0
    elif step_is_unfinished:
        batches.increment_completed()

    total = epochs.total
    is_reopened = reopens_its_epoch(fit_loop, would_load or was_stopped)
    is_after_epoch = has_ended(total) and not is_reopened
    is_reloaded = is_after_epoch and _has_loaders_of_the_next_epoch(fit_loop)
    for counts in (epochs.total, epochs.current):
        if is_after_epoch:
            counts.ready = counts.started = counts.completed = counts.processed
        elif is_reopened:
            counts.processed = counts.completed = counts.processed - 1

    pass_is_over = is_after_epoch or batches.is_last_batch
    inherits = pass_is_over and (would_load or not is_reloaded)
    later = states if inherits and _carries_over(fit_loop, stateful, states, would_load) else []
    if pass_is_over:
        fit_loop._combined_loader_states_to_load = []
    if is_after_epoch:
        fit_loop._restarting = fit_loop.epoch_loop.restarting = False
    elif total.ready:
        fit_loop._restarting = fit_loop.epoch_loop.restarting = True
    has_stepped = not is_after_epoch and batches.current.completed > 0
    return Restart(
        is_after_epoch,
        pass_is_over,
        step_is_unfinished,
        has_stepped,
        is_reopened,
        has_metrics=was_stopped,
        states_for_next_pass=later,
        is_reloaded=is_reloaded,
    )


def _has_loaders_of_the_next_epoch(fit_loop: Any) -> bool:
    epoch = int(fit_loop.epoch_progress.current.processed)
    reloads = fit_loop.trainer.reload_dataloaders_every_n_epochs
    return bool(reloads) and epoch_to_ask_in(fit_loop, epoch) == epoch


def _carries_over(fit_loop: Any, loaders: list[Any], states: list[Any], would_load: bool) -> bool:
    """Say whether to load the states of a pass that is over, for what the next one inherits."""
    for loader, state in zip(loaders, states, strict=True):
        is_changed = is_for_another_layout(fit_loop.trainer, loader, entry_in(state))
        if is_changed or workers_in(state) != loader.num_workers:
            return False
    has_streams = any(map(reads_a_stream, loaders))
    if not would_load and has_other_data(fit_loop, states, is_strict=has_streams):
        return False
    if would_load or not has_streams:
        return True
    # A stream that limit_train_batches has cut short may go on where it was.
    is_cut_short = not any(state[FINISHED] for state in states)
    return is_cut_short and fit_loop.epoch_loop.batch_progress.is_last_batch


def has_other_data(fit_loop: Any, states: list[Any], *, is_strict: bool) -> bool:
    if is_strict and (saved := in_checkpoint.get(fit_loop)):
        if saved["outlines"] != outlines_of(fit_loop):
            return True
    elif is_strict and not any(map(entry_in, states)):  # Without shimkit, nothing tells.
        return True
    loaders = training_loaders(fit_loop)
    pairs = ((loaders[i], states[n]) for i, n in states_by_loader(fit_loop, states).items())
    return not all(
        is_for_another_layout(fit_loop.trainer, loader, entry_in(state))
        or could_be_from(state, loader, entry_in(state))
        for loader, state in pairs
    )
