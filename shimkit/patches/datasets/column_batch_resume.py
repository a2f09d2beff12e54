import itertools
from collections.abc import Iterator
from typing import Any

from shimkit._streams.checkpoint import keep_marks
from shimkit._streams.cursor import Cursor, ReplayMark
from shimkit._streams.pipeline import MODULE, State, shallow_copy
from shimkit._streams.replay_bounds import PositionMissedError, is_being_replayed
from shimkit.patching import Patch, Seen, Upstream, Window, warn_once

PATCH = Patch(
    "datasets-column-batch-resume",
    topic="resume",
    symptom="Resuming batch(by_column=...) drops or splits the group that was being gathered.",
    cause="The rows of the unfinished group count as read, and are not in the state.",
    cure="Saves the position of the table in which that group began, and replays from there.",
    window=Window("5.0.0"),
)


def _gathers_groups(node: Any) -> bool:
    return getattr(node, "is_batch_accumulate_arrow_table_function", False)


class GroupMark(ReplayMark):
    """A state of the input, the tables made since, and the pieces used of the next."""

    input: State
    tables: int
    pieces: int


keep_marks(PATCH, _gathers_groups, GroupMark)


@PATCH.wraps(MODULE, "MappedExamplesIterable._iter_arrow")
def replay_open_group(upstream: Upstream, self: Any, max_chunksize: int | None = None) -> Any:
    if not (_gathers_groups(self) and self._state_dict):
        return upstream(self, max_chunksize)
    return _groups(upstream, self, max_chunksize)


class _GroupCursor(Cursor[GroupMark]):
    position: GroupMark

    def mark(self) -> GroupMark:
        return self.position

    def tables(self, upstream: Upstream, start: State) -> Iterator[tuple[Any, Any, State, int]]:
        """Yield each table with its key, a state to replay it from, and the tables made since."""
        anchor, since, before_table = start, 0, start
        # Upstream makes one table of finished groups, often empty, for each table that it reads.
        for key, table in upstream(shallow_copy(self.node, ex_iterable=self.source), None):
            yield key, table, anchor, since
            if len(table):  # A finished group means that the open one began in the table just read.
                anchor, since = before_table, 0
            since, before_table = since + 1, self.input_state()


def _groups(upstream: Upstream, node: Any, max_chunksize: int | None) -> Iterator[Any]:
    cursor, state = _GroupCursor(PATCH.id, node), node._state_dict
    position = cursor.input_state()
    start = cursor.loaded or GroupMark(
        # Saved without this patch: go on as upstream would.
        input=state["previous_state"] or position,
        tables=0,
        pieces=state["num_examples_since_previous_state"],
    )
    cursor.position = start.copy()
    cursor.position["settled"] = False
    cursor.publish()
    state.update(previous_state=None, num_examples_since_previous_state=0)
    tables, used = cursor.tables(upstream, start["input"]), start["pieces"]
    try:
        with cursor.replaying(start["input"], position):
            begun = list(itertools.islice(tables, start["tables"], start["tables"] + 1))
    except PositionMissedError:
        if is_being_replayed(node):
            raise
        warn_once(
            f"batch(by_column=) cannot be resumed exactly by {PATCH.id}: its input is not what it "
            "was. It goes on from the saved position, without the rows that it had in hand."
        )
        tables, begun, used = cursor.tables(upstream, position), [], 0
        cursor.position = GroupMark(input=position, tables=0, pieces=0)
    cursor.publish()

    for key, table, anchor, since in itertools.chain(begun, tables):
        pieces = table.to_batches(max_chunksize) if max_chunksize else [table]
        for count, piece in enumerate(pieces[used:], start=used + 1):
            cursor.position = GroupMark(input=anchor, tables=since, pieces=count, settled=True)
            yield key, piece
            cursor.position = GroupMark(input=anchor, tables=since, pieces=count)
        used = 0


@PATCH.reproducer
def resume_between_groups() -> Seen:
    from shimkit._rigs.streams import resume, source

    return resume(lambda: source().batch(by_column="g", batch_size=4), cuts=[5])
