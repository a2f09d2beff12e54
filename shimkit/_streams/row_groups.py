"""Has upstream's Parquet reader begin at a later row group.

The reader opens each file as a `pyarrow.dataset` fragment. Before 5.0.0 it cannot be told which
part to read, and from then on that changes the size of its tables. So one call of it gets a
stand-in for `pyarrow.dataset`, whose fragments skip. Nothing changes for other calls or threads.
"""

import itertools
import types
from collections.abc import Iterator
from typing import Any

_PARQUET = "datasets.packaged_modules.parquet.parquet"
_ARROW_DATASETS = "ds"  # The reader's name for `pyarrow.dataset`.


def can_seek(source: Any) -> bool:
    """Say whether a source reads whole Parquet files, whose metadata then counts its rows."""
    reader = source.generate_tables_fn
    return (
        isinstance(reader, types.MethodType)
        # Not a subclass's reader, nor one that another tool has wrapped.
        and type(reader.__self__).__module__ == _PARQUET
        and getattr(reader, "__globals__", {}).get("__name__") == _PARQUET
        and vars(reader.__self__)["config"].filters is None
        and not any(source.kwargs.get("row_groups_list") or ())
    )


def read_from(row: int, reader: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    """Read a shard. One table of nulls stands for the whole row groups before `row`."""
    import pyarrow

    seek = _Seek(row)
    tables = _with_seek(reader, seek)(**kwargs)
    first = list(itertools.islice(tables, 1))  # By now, all that is skipped has been counted.
    yield "skipped", pyarrow.table({"skipped": pyarrow.nulls(seek.skipped)})
    while first:
        yield first.pop()
    yield from tables


class _Seek:
    """Counts off the row groups before a row."""

    def __init__(self, row: int) -> None:
        self._row, self.skipped = row, 0

    def groups_to_read(self, groups: list[Any]) -> list[int]:
        for index, group in enumerate(groups):
            if self.skipped + group.num_rows > self._row:
                self._row = -1  # A shard may have more files, and those are read whole.
                return [each.id for each in groups[index:]]
            self.skipped += group.num_rows
        return []


class _Fragment:
    """A file. Its `row_groups` stay whole, as the first of them sets the size of the tables."""

    def __init__(self, fragment: Any, seek: _Seek) -> None:
        self._fragment, self._seek = fragment, seek

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fragment, name)

    def to_batches(self, **options: Any) -> Any:
        ids = self._seek.groups_to_read(self._fragment.row_groups)
        return self._fragment.subset(row_group_ids=ids).to_batches(**options) if ids else ()


def _with_seek(reader: Any, seek: _Seek) -> Any:
    import pyarrow.dataset

    def file_format(*args: Any, **kwargs: Any) -> Any:
        make = pyarrow.dataset.ParquetFileFormat(*args, **kwargs).make_fragment
        return types.SimpleNamespace(make_fragment=lambda *a, **k: _Fragment(make(*a, **k), seek))

    stand_in = types.SimpleNamespace(**vars(pyarrow.dataset) | {"ParquetFileFormat": file_format})
    names = reader.__globals__ | {_ARROW_DATASETS: stand_in}
    function = types.FunctionType(reader.__code__, names, None, reader.__defaults__)
    return types.MethodType(function, reader.__self__)
