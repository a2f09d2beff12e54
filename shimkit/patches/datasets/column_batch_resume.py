from collections.abc import Iterator
from typing import Any, TypedDict

from shimkit._streams.checkpoint import keep_marks
from shimkit._streams.cursor import Cursor
from shimkit._streams.pipeline import MODULE, State
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "datasets-column-batch-resume",
    topic="resume",
    symptom="Resuming batch(by_column=...) drops or splits the group that was being gathered.",
    cause="The rows of the unfinished group count as read, and are not in the state.",
    cure="Saves the position of the table in which that group began, and replays from there.",
    window=Window("5.0.0"),
    opt_in=True,
    group="exact-resume",
)


def _gathers_groups(node: Any) -> bool:
    return getattr(node, "is_batch_accumulate_arrow_table_function", False)


class GroupMark(TypedDict):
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


def _groups(upstream: Upstream, node: Any, max_chunksize: int | None) -> Iterator[Any]:
    cursor, state = _GroupCursor(PATCH.id, node), node._state_dict
    start = cursor.loaded or GroupMark(
        # Saved without this patch: go on as upstream would.
        input=state["previous_state"] or cursor.input_state(),
        tables=0,
        pieces=state["num_examples_since_previous_state"],
    )
    cursor.position = start
    cursor.publish()
    state.update(previous_state=None, num_examples_since_previous_state=0)
    cursor.rewind_input(start["input"])

    anchor, anchor_index, before_table = start["input"], 0, start["input"]
    # Upstream makes one table of finished groups, often empty, for each table that it reads.
    for index, (key, table) in enumerate(upstream(node, None)):
        pieces = table.to_batches(max_chunksize) if max_chunksize else [table]
        for used, piece in enumerate(pieces, start=1):
            if (index, used) > (start["tables"], start["pieces"]):
                cursor.position = GroupMark(input=anchor, tables=index - anchor_index, pieces=used)
                yield key, piece
        # A finished group means that the open one began in the table just read.
        if len(table):
            anchor, anchor_index = before_table, index
        before_table = cursor.input_state()


@PATCH.reproducer
def resume_between_groups() -> Seen:
    from shimkit._rigs.streams import resume, source

    return resume(lambda: source().batch(by_column="g", batch_size=4), cuts=[5])
