from collections.abc import Iterable, Iterator
from typing import Any

from shimkit._streams.pipeline import MODULE, flatten, shallow_copy, since_oldest
from shimkit._streams.row_groups import can_seek, read_from
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-parquet-seek",
    topic="resume",
    symptom="A resume reads its current Parquet file again from the start, which for a large "
    "remote file takes minutes.",
    cause="The source reads the tables before the saved row, only to count and discard them.",
    cure="Counts the earlier row groups by the file's metadata, and has upstream's reader begin "
    "after them. With row filters the count is unknown, and the file is read as before.",
    window=since_oldest(),
)


@PATCH.wraps(MODULE, "ArrowExamplesIterable.__iter__")
@PATCH.wraps(MODULE, "ArrowExamplesIterable._iter_arrow")
@PATCH.wraps(MODULE, "ShuffledDataSourcesArrowExamplesIterable.__iter__", optional=True)
@PATCH.wraps(MODULE, "ShuffledDataSourcesArrowExamplesIterable._iter_arrow", optional=True)
def start_at_the_row_group(upstream: Upstream, self: Any) -> Any:
    return flatten(_chunks(upstream, self)) if can_seek(self) else upstream(self)


def _chunks(upstream: Upstream, source: Any) -> Iterator[Iterable[Any]]:
    state, reader = source._state_dict, source.generate_tables_fn

    def read(**kwargs: Any) -> Iterator[Any]:
        return read_from(state["shard_example_idx"], reader, kwargs)

    is_resumed = state and state["shard_example_idx"]
    yield upstream(shallow_copy(source, generate_tables_fn=read) if is_resumed else source)


@PATCH.reproducer
def resume_after_spoiling_what_was_read() -> Seen:
    import itertools

    from shimkit._rigs.reproducing import crash_or
    from shimkit._rigs.streams import ROWS, compare, numbers, parquet_file

    with parquet_file() as (path, build):
        first, resumed = build(), build()
        before = numbers(itertools.islice(first, ROWS - 2))
        resumed.load_state_dict(first.state_dict())
        content = path.read_bytes()
        path.write_bytes(content[:4] + bytes(40) + content[44:])  # The first row group's header.
        return crash_or(lambda: compare(before, numbers(resumed), list(range(ROWS))), OSError, "")
