"""Judges a loader's saved position: shimkit's entry if there is one, or else torchdata's state."""

from collections.abc import Callable, Iterator
from typing import Any

from shimkit._inspect.checkpoint import (
    FROM_NOW_ON,
    Checkpoint,
    RankPosition,
    Verdict,
    count,
    ranks_named,
)
from shimkit._inspect.streams import is_at_start, is_stream_state, judge_streams
from shimkit._loaders import torchdata_state
from shimkit._loaders.formats import read_entry
from shimkit._loaders.messages import rows_trained
from shimkit._loaders.position import FORMAT, KEY, Entry, Position, layout_in, positions_in
from shimkit._streams.pipeline import State
from shimkit._streams.readers import stream_states_in

_SEEKS, _SKIPS, _REPLAYS = "loads its state", "skips indices", "replays"


def parts_of(value: Any, is_wanted: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """Yield the outermost wanted parts of a saved object, each with the keys that lead to it."""
    waiting, seen = [("", value)], set()
    while waiting:
        path, part = waiting.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if is_wanted(part):
            yield path, part
        elif isinstance(part, dict | list | tuple):
            items = part.items() if isinstance(part, dict) else enumerate(part)
            inner = [(key, each) for key, each in items if isinstance(each, dict | list | tuple)]
            waiting += [(f"{path}.{key}" if path else str(key), each) for key, each in inner[::-1]]


def open_entry(checkpoint: Checkpoint, saved: Any) -> Entry:
    """Read shimkit's entry, and note who wrote it. Raises `ValueError` as a resume would."""
    entry = read_entry(saved, "resume without shimkit")
    checkpoint.loader_format = saved["format"]
    layout = dict(entry["layout"])
    if saved["format"] == FORMAT:
        checkpoint.versions |= entry["versions"]
        checkpoint.patches = entry["patches"]
    else:  # The rest has been made up by the reader.
        del layout["split"]
    checkpoint.layout = checkpoint.layout or layout
    return entry


def judge_entry(
    checkpoint: Checkpoint,
    entry: Entry,
    name: str,
    way_back: Callable[[Position], str] | None = None,
) -> None:
    layout, positions = layout_in(entry), positions_in(entry)
    by_rank = {each.rank: each for each in reversed(positions)}
    main = positions[0]
    readers = [by_rank[rank] for rank in sorted(by_rank)]
    readers = readers[:1] if layout.split == "dispatch" else readers
    checkpoint.positions += [
        RankPosition(
            name,
            each.rank,
            each.epoch if each.epoch is not None else _epoch_in(each.state),
            each.rows // layout.batch_size,
            each.rows,
            each.has_ended,
            (way_back or way_back_to)(each),
        )
        for each in readers
    ]
    if main.has_ended or not (rows := rows_trained(main, layout)):
        checkpoint.find("position", Verdict.EXACT, "it was saved between two epochs.")
        return
    text = f"it goes on after the {count(rows, 'row')} that all ranks had trained on in the epoch."
    checkpoint.find("position", Verdict.EXACT, text)
    if layout.split != "dispatch" and (missing := set(range(layout.ranks)) - by_rank.keys()):
        _judge_missing_ranks(checkpoint, main, missing)
    _judge_states(checkpoint, [each.state for each in readers if each.state])


def way_back_to(position: Position) -> str:
    if position.origin:
        return "shares out the rest"
    if position.has_ended or not position.rows:
        return "starts an epoch"
    if position.state:
        return _way_back_by(position.state)
    return _SKIPS if position.sampling else _REPLAYS


def _way_back_by(state: State) -> str:
    if state[torchdata_state.FINISHED]:
        return "starts an epoch"
    if not _reads_a_stream(state):
        return _SKIPS
    return _SEEKS if torchdata_state.has_stream_state(state) and not _is_dead(state) else _REPLAYS


def _judge_missing_ranks(checkpoint: Checkpoint, main: Position, missing: set[int]) -> None:
    lack = f"it lacks the position of {ranks_named(missing)}"
    has_own_place = main.origin or (main.state and torchdata_state.has_stream_state(main.state))
    if not has_own_place:
        checkpoint.find("ranks", Verdict.EXACT, f"{lack}, but all ranks count the same rows.")
    elif not main.origin and (main.epoch == 0 or stream_states_in(main.state)):
        checkpoint.find("ranks", Verdict.EXACT, f"{lack}, which will replay the epoch so far.")
    else:
        checkpoint.find(
            "ranks",
            Verdict.UNPROVEN,
            f"{lack}. Unless that lies on another node's disk, or all shards are alike, rows of "
            "this epoch are repeated or lost.",
            "Save on every rank, and prefer a checkpoint that has them all.",
        )


def judge_own_states(checkpoint: Checkpoint, states: dict[int | None, State], name: str) -> None:
    """Judge torchdata's states by their ranks, where the trainer's reader has no objection."""
    _list_states(checkpoint, states, name)
    unfinished = [each for each in states.values() if not each[torchdata_state.FINISHED]]
    if not unfinished:
        checkpoint.find("position", Verdict.EXACT, "it was saved between two epochs.")
        return
    batches = count(torchdata_state.batches_in(unfinished[0]), "batch")
    checkpoint.find("position", Verdict.EXACT, f"the loader goes on after {batches} of its pass.")
    if any(map(_is_dead, unfinished)):
        text = (
            "datasets 5.0.0 has saved position zero, so shimkit replays the loader's batches. "
            "Without shimkit, the stream starts over."
        )
        checkpoint.find("stream", Verdict.EXACT, text)
    _judge_states(checkpoint, [each for each in unfinished if not _is_dead(each)])


def _list_states(checkpoint: Checkpoint, states: dict[int | None, State], name: str) -> None:
    for rank, state in states.items():
        checkpoint.layout.setdefault("workers", torchdata_state.workers_in(state))
        checkpoint.positions.append(
            RankPosition(
                name,
                rank,
                _epoch_in(state),
                torchdata_state.batches_in(state),
                rows_in(state),
                bool(state[torchdata_state.FINISHED]),
                _way_back_by(state),
            )
        )


def judge_order(checkpoint: Checkpoint, state: State) -> None:
    """For a state without an entry, and a trainer that does not fix the order by itself."""
    is_mid_pass = torchdata_state.batches_in(state) and not state[torchdata_state.FINISHED]
    if is_mid_pass and not (_reads_a_stream(state) or torchdata_state.has_sampler_state(state)):
        checkpoint.find(
            "order",
            Verdict.UNPROVEN,
            "the sampler has saved a count, and not its order. That is exact if the order follows "
            "from a seed and the epoch, as a DistributedSampler's does. Otherwise rows of this "
            "epoch are repeated and lost.",
            FROM_NOW_ON,
        )


def judge_one_rank_for_all(checkpoint: Checkpoint, state: State, ranks: int | None) -> None:
    """Without shimkit, most trainers save one state, and every rank loads it."""
    if ranks == 1 or state[torchdata_state.FINISHED] or not torchdata_state.has_stream_state(state):
        return
    job = f"The other {count(ranks - 1, 'rank')}" if ranks else "If the job had more ranks, those"
    checkpoint.find(
        "ranks",
        Verdict.UNPROVEN,
        f"it holds one rank's position in the stream. {job} will take it too, and repeat or lose "
        "rows of this epoch unless all shards are alike.",
        FROM_NOW_ON,
    )


def entry_of(checkpoint: Checkpoint, state: State) -> Entry | None:
    return open_entry(checkpoint, state[KEY]) if KEY in state else None


def rows_in(state: State) -> int | None:
    """Return the rows that the pass had delivered, counting a short batch as whole."""
    has_workers = "_snapshot" in state
    main = state["_snapshot"]["_main_snapshot"] if has_workers else state
    rows = (main.get("_sampler_iter_state") or {}).get("samples_yielded")
    if not (isinstance(rows, int) and has_workers and rows):
        return rows if isinstance(rows, int) else None
    # The sampler also counts the batches that it asked of a worker that had run out.
    asked = main["_sampler_iter_yielded"]
    if asked <= 0 or rows % asked or state["_steps_since_snapshot"]:
        return None
    return int(rows // asked * torchdata_state.batches_in(state))


def _readers_in(state: State) -> list[State]:
    snapshots = state["_snapshot"]["_worker_snapshots"] if "_snapshot" in state else {"": state}
    return [each for each in snapshots.values() if each]


def _reads_a_stream(state: State) -> bool:
    return any(each.get("fetcher_state") for each in _readers_in(state))


def _epoch_in(state: State | None) -> int | None:
    return max(torchdata_state.stream_epochs_in(state), default=None) if state else None


def _is_dead(state: State) -> bool:
    streams = stream_states_in(state)
    return bool(streams and all(map(is_at_start, streams)) and torchdata_state.batches_in(state))


def _judge_states(checkpoint: Checkpoint, states: list[State]) -> None:
    readers: list[tuple[list[State], int | None]] = []
    for state in states:
        if bare := stream_states_in(state):
            readers.append((bare, rows_in(state)))
        else:  # A dataset around the stream may pack or drop its rows.
            inner = parts_of(_readers_in(state), is_stream_state)
            readers += [([stream], None) for _, stream in inner]
    judge_streams(checkpoint, readers)
