"""Reads the state of torchdata's `StatefulDataLoader`."""

from collections.abc import Iterator
from typing import Any

from shimkit._core.registry import is_applied
from shimkit._streams.pipeline import State, is_a

FINISHED = "_iterator_finished"
# Its window has the releases whose private fields are known. Other loaders are left alone.
PATCH_ID = "torchdata-resumed-pass"


def is_stateful(loader: object) -> bool:
    """Say whether it is torchdata's. A job may have a class of its own by the same name."""
    is_theirs = is_a(loader, "StatefulDataLoader") and hasattr(loader, "next_iter_state")
    return is_theirs and is_applied(PATCH_ID)


def is_loader_state(state: object) -> bool:
    """Say whether this is torchdata's own state. A subclass may save something else."""
    return isinstance(state, dict) and FINISHED in state


def workers_in(state: State) -> int:
    return len(state["_snapshot"]["_worker_snapshots"]) if "_snapshot" in state else 0


def batches_in(state: State) -> int:
    """Return the number of batches that the pass had delivered."""
    if "_snapshot" in state:
        return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])
    return int(state.get("_num_yielded", 0))


def _readers_in(state: State) -> list[State]:
    has_workers = "_snapshot" in state
    return list(state["_snapshot"]["_worker_snapshots"].values()) if has_workers else [state]


def is_of_a_stream(state: State) -> bool:
    return any(each["fetcher_state"] for each in _readers_in(state))


def has_stream_state(state: State) -> bool:
    """Say whether an iterable dataset has saved a position of its own."""
    fetchers = [(each["dataset_state"], each["fetcher_state"]) for each in _readers_in(state)]
    return any(fetcher and (own or fetcher["dataset_iter_state"]) for own, fetcher in fetchers)


def has_sampler_state(state: State) -> bool:
    """Say whether a sampler has saved its order. A batch sampler alone saves only a count."""
    main = state["_snapshot"]["_main_snapshot"] if "_snapshot" in state else state
    saved = [main.get("_index_sampler_state"), main.get("_sampler_iter_state")]
    return any(each is not None and not _is_a_count(each) for each in saved)


def sampler_generator_in(state: Any) -> Any:
    """Return the state from which torchdata's `RandomSampler` drew the pass, if there is one."""
    if not isinstance(state, dict):
        return None
    if state.keys() == {"generator", "yielded"}:
        return state["generator"]
    found = (sampler_generator_in(value) for value in state.values())
    return next((each for each in found if each is not None), None)


def _is_a_count(state: object) -> bool:
    return isinstance(state, dict) and state.keys() == {"samples_yielded"}


def stream_epochs_in(state: State) -> list[int]:
    """Return the epoch of each `datasets` stream, as the first reader has saved them."""
    return [stream["epoch"] for stream in _stream_states(_readers_in(state)[:1])]


def _stream_states(state: Any) -> Iterator[State]:
    if isinstance(state, dict) and "examples_iterable" in state and "epoch" in state:
        yield state
    elif isinstance(state, dict | list | tuple):
        for value in state.values() if isinstance(state, dict) else state:
            if isinstance(value, dict | list | tuple):
                yield from _stream_states(value)
