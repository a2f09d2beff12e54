"""Judges the saved states of `datasets` streams."""

import json
from collections.abc import Iterator
from typing import Any

from shimkit._inspect.checkpoint import FROM_NOW_ON, Checkpoint, Verdict, count
from shimkit._inspect.read_ahead import read_ahead
from shimkit._streams.checkpoint import FORMAT, KEY, take_marks_out
from shimkit._streams.marks import PREFIX, State
from shimkit._streams.pipeline import at_start
from shimkit._streams.readers import LOST_POSITION

SHUFFLE = "datasets-exact-shuffle"


def is_stream_state(value: Any) -> bool:
    has_steps = isinstance(value, dict) and isinstance(value.get("examples_iterable"), dict)
    return has_steps and isinstance(value.get("epoch"), int)


def marks_of(state: State) -> dict[str, Any]:
    """Return the marks by their keys, or raise `ValueError`."""
    if KEY not in state:
        return {each["key"]: each["mark"] for each in take_marks_out(state)[1]}
    version = state[KEY].get("format") if isinstance(state[KEY], dict) else None
    if version != FORMAT:
        raise ValueError(
            f"the stream's state has shimkit format {version!r}, and this shimkit reads format "
            f"{FORMAT}. Upgrade shimkit."
        )
    try:
        return {each["key"]: each["mark"] for each in json.loads(state[KEY]["marks"])}
    except (LookupError, TypeError, ValueError):
        raise ValueError(
            f"the stream's {KEY!r} entry is damaged. Drop that key to resume inexactly."
        ) from None


def _patches_in(marks: dict[str, Any]) -> Iterator[str]:
    return (key.removeprefix(PREFIX).partition("/")[0] for key in marks)


def is_at_start(state: State) -> bool:
    return at_start(state) and at_start(list(marks_of(state).values()))


def judge_streams(checkpoint: Checkpoint, readers: list[tuple[list[State], int | None]]) -> None:
    """Each reader is a rank's states of one stream, and the rows that its loader had taken."""
    lost, is_all = 0, True
    for states, delivered in readers:
        marked = {patch for state in states for patch in _patches_in(marks_of(state))}
        if checkpoint.loader_format is None and marked:
            checkpoint.patches = sorted({*marked, *(checkpoint.patches or ())})
        if SHUFFLE in {*marked, *(checkpoint.patches or ())} or all(map(is_at_start, states)):
            continue
        # A mark mends the gap below its own step.
        gap = read_ahead(states, delivered)
        lost, is_all = lost + gap.rows * (not marked), is_all and gap.is_all
    if lost:
        checkpoint.find(
            "stream",
            Verdict.LOSES_ROWS,
            f"about {count(lost, 'row')} had been read ahead, into a shuffle's buffer or a map's "
            "table, and the saved state lacks them.",
            FROM_NOW_ON,
        )
    elif not is_all:
        checkpoint.find(
            "stream",
            Verdict.UNPROVEN,
            "the state does not show whether the stream has a shuffle(). If so, each worker of "
            "each rank loses the rows in its buffer, up to buffer_size.",
            FROM_NOW_ON,
        )
    elif readers:
        checkpoint.find("stream", Verdict.EXACT, "no row that had been read ahead is lost.")


def judge_bare_stream(checkpoint: Checkpoint, state: State, name: str) -> None:
    """Judge a stream that was saved by itself, and not through its loader."""
    if lost := marks_of(state).get(LOST_POSITION):
        checkpoint.find(
            "position",
            Verdict.FAILS,
            f"{name} was saved while DataLoader workers were {count(lost['batches'], 'batch')} "
            f"into epoch {lost['epoch']}, and lacks their position, so datasets-state-in-workers "
            "refuses it.",
            "Do not load it: set that epoch, and discard that many batches. From now on, save a "
            "StatefulDataLoader's state.",
        )
    elif is_at_start(state):
        checkpoint.find(
            "position",
            Verdict.STARTS_OVER,
            f"{name} is at the first row of epoch {state['epoch']}. If the job had read on, its "
            "position is lost: DataLoader workers keep theirs to themselves, and datasets 5.0.0 "
            "saves zero after a resume.",
            "Discard the batches that were trained on. From now on, save a StatefulDataLoader's "
            "state.",
        )
    else:
        checkpoint.find("position", Verdict.EXACT, f"{name} holds a position in its epoch.")
        judge_streams(checkpoint, [([state], None)])
