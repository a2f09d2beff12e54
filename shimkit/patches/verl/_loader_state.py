"""What the resume patches read and change in the state of a trainer's `StatefulDataLoader`."""

import contextlib
from typing import Any


def leave_finished_epoch(loader: Any, step: int, total_steps: int) -> None:
    """Use up a loaded state if the trainer, counting steps, is already in the next epoch.

    A job that has taken all its steps is left alone: with a new epoch, it would take one more.
    """
    import torch

    state = getattr(loader, "next_iter_state", None)
    if not state or state.get("_iterator_finished", True) or not 0 < step < total_steps:
        return
    if step % len(loader) or batches_in(state) != len(loader):
        return
    # A pass, and not a reset, so that a dataset or a sampler still gets its own state. The saved
    # job drew no seed for this pass. A state of fewer ranks lies past the end of this rank's rows.
    with torch.random.fork_rng(devices=[]), contextlib.suppress(StopIteration):
        next(iter(loader))
    loader.next_iter_state = None


def batches_in(state: dict[str, Any]) -> int:
    if "_snapshot" in state:  # With workers.
        return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])
    return int(state.get("_num_yielded", 0))


def sampler_state_in(state: dict[str, Any]) -> dict[str, Any]:
    main = state["_snapshot"]["_main_snapshot"] if "_snapshot" in state else state
    return main.get("_sampler_iter_state") or {}
