"""What a trainer's checkpoint holds of a torchdata `StatefulDataLoader`. See docs/checkpoints.md.

torchdata ignores an unknown top-level key. So a checkpoint holds the loader's state untouched, and
each rank's position under one key in it.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

from shimkit._core.errors import ShimkitWarning
from shimkit._core.settings import warn_once
from shimkit._streams.pipeline import State, is_a

LOADER_MODULE = "torchdata.stateful_dataloader.stateful_dataloader"
FINISHED = "_iterator_finished"
KEY = "shimkit"
FORMAT = 1

# The settings that give a position its meaning, by the names that messages use.
Layout = dict[str, int | None]


class Position(TypedDict, total=False):
    """Where one rank is: load `state`, then discard `skip` batches. The rest is optional."""

    state: State
    skip: int
    epoch: int
    has_left_pass: bool
    padding: list[Any]
    order: Any
    random: State


def is_stateful_loader(loader: Any) -> bool:
    """Say whether it is torchdata's. A job may have a class of its own by the same name."""
    return is_a(loader, "StatefulDataLoader") and hasattr(loader, "next_iter_state")


def is_loader_state(state: Any) -> bool:
    """Say whether this is torchdata's own state. A subclass may save something else."""
    return isinstance(state, dict) and FINISHED in state


def layout_of(loader: Any, world_size: int) -> Layout:
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    return {
        "world size": world_size,
        "batch size": loader.batch_size or getattr(batches, "batch_size", None),
        "number of workers": loader.num_workers,
    }


def differences(saved: Layout, now: Layout) -> str:
    """Name the settings that have changed, or return an empty string."""
    changed = [name for name in now if saved.get(name, now[name]) != now[name]]
    return ", and ".join(f"the {name} was {saved[name]} and is now {now[name]}" for name in changed)


def with_positions(state: State, layout: Layout, positions: Mapping[int, Position]) -> State:
    ranks = {str(rank): position for rank, position in positions.items()}
    return state | {KEY: {"format": FORMAT, "layout": layout, "ranks": ranks}}


def without_positions(state: State) -> State:
    return {key: value for key, value in state.items() if key != KEY}


def saved_position(state: State, rank: int, world_size: int) -> Position | None:
    """Return what was saved for this rank, if a job of this size saved it."""
    if KEY not in state:
        return None
    entry = state[KEY]
    check_format(entry, f"drop the {KEY!r} key of the loader's state to resume inexactly")
    is_same_size = entry["layout"]["world size"] == world_size
    return entry["ranks"].get(str(rank)) if is_same_size else None


def check_format(entry: Any, way_round: str) -> None:
    version = entry.get("format") if isinstance(entry, dict) else None
    if version != FORMAT:
        raise ValueError(
            f"this checkpoint has shimkit loader format {version!r}, and this shimkit reads format "
            f"{FORMAT}. Upgrade shimkit, or {way_round}."
        )


def position_to_load(state: State, rank: int, layout: Layout, *, is_shared: bool) -> Position:
    """Return this rank's position, or the next best, and say what will be wrong with it.

    `is_shared` says that one position serves all ranks, as when one of them reads for all.
    """
    world_size = layout["world size"] or 1
    position = saved_position(state, rank, world_size)
    saved: Layout = state[KEY]["layout"] if KEY in state else {}
    if changes := differences({"number of workers": workers_in(state)} | saved, layout):
        warn_once(
            f"Since this checkpoint was saved, {changes}. A loader's position may not carry over "
            "such a change: rows may be repeated or lost, or torchdata may refuse the state. "
            "Resume with the old settings to go on exactly."
        )
    elif position is None and world_size > 1 and not is_shared and _is_inside_a_stream(state):
        notify(
            f"This checkpoint holds one rank's position in the stream, and rank {rank} may not be "
            "that rank. Unless all shards are alike, it will repeat or lose rows in this epoch."
        )
    if position is None and (first := saved_position(state, 0, world_size)):
        # Only rank 0 has saved. All ranks must still agree on the epoch and its order.
        position = first.copy()
        position.pop("random", None)
    if position is None:
        return Position(state=without_positions(state), skip=0)
    old, new = saved["batch size"] or 1, layout["batch size"] or 1
    return position | {"skip": position["skip"] * old // new}


def workers_in(state: State) -> int:
    return len(state["_snapshot"]["_worker_snapshots"]) if "_snapshot" in state else 0


def batches_in(state: State) -> int:
    """Return the number of batches that the pass had delivered."""
    if "_snapshot" in state:
        return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])
    return int(state.get("_num_yielded", 0))


def stream_epoch_in(state: State) -> int | None:
    """Return the epoch of the `datasets` stream in a loader's state, if it has one."""
    return max((stream["epoch"] for stream in _stream_states(state)), default=None)


def notify(message: str, *, key: str = "") -> None:
    """Warn of a cost, or of a mere risk. That is no reason to stop a job, even in strict mode."""
    try:
        warn_once(message, key=key)
    except ShimkitWarning:
        logging.getLogger("shimkit").warning(message)


def _is_inside_a_stream(state: State) -> bool:
    readers = state["_snapshot"]["_worker_snapshots"].values() if "_snapshot" in state else [state]
    has_position = any(each["fetcher_state"] and each["dataset_state"] for each in readers)
    return has_position and not state[FINISHED] and batches_in(state) > 0


def _stream_states(state: Any) -> Iterator[State]:
    if isinstance(state, dict):
        if "examples_iterable" in state and "epoch" in state:
            yield state
        else:
            for value in state.values():
                yield from _stream_states(value)
