"""What the reproducers share: a small stream, and a way to stop and resume it."""

import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shimkit._core.errors import ShimkitWarning
from shimkit._core.patch import Seen

ROWS = 24


def source(shards: int = 1) -> Any:
    """Return a stream whose column `i` counts the rows, and whose `g` groups them in threes."""
    import datasets

    columns = {"i": list(range(ROWS)), "g": [row // 3 for row in range(ROWS)]}
    return datasets.Dataset.from_dict(columns).to_iterable_dataset(num_shards=shards)


def generated(rows: int = ROWS, shards: int = 1) -> Any:
    """Return a stream that is not Arrow data, which has faults of its own."""
    import datasets

    def generate(parts: list[range]) -> Iterator[dict[str, int]]:
        return ({"i": row} for part in parts for row in part)

    parts = [range(rows * k // shards, rows * (k + 1) // shards) for k in range(shards)]
    return datasets.IterableDataset.from_generator(generate, gen_kwargs={"parts": parts})


@contextmanager
def parquet_file() -> Iterator[tuple[Path, Callable[[], Any]]]:
    """Give a file of four row groups, and a function that builds a stream of it."""
    import datasets
    import pyarrow.parquet

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        table = pyarrow.table({"i": range(ROWS)})
        pyarrow.parquet.write_table(table, path, row_group_size=ROWS // 4)
        options = {"data_files": str(path), "cache_dir": folder, "streaming": True}
        yield path, lambda: datasets.load_dataset("parquet", **options)["train"]


def loader(dataset: Any, workers: int) -> Any:
    from torchdata.stateful_dataloader import StatefulDataLoader

    # A worker that is forked needs no importable `__main__`.
    context = "fork" if workers else None
    return StatefulDataLoader(dataset, num_workers=workers, multiprocessing_context=context)


class LastStep:
    """Resumes a stream's steps by themselves: on 5.0.0, no stream survives a second resume."""

    def __init__(self, stream: Any, batch_size: int = 1) -> None:
        self._step = stream._prepare_ex_iterable_for_iteration(batch_size=batch_size)
        self.state_dict, self.load_state_dict = self._step.state_dict, self._step.load_state_dict

    def __iter__(self) -> Iterator[Any]:
        return (item for _, item in (self._step.iter_arrow or self._step.__iter__)())


def numbers(items: Iterable[Any]) -> list[int]:
    """Return column `i` of some rows or batches."""
    import numpy as np

    return [int(number) for item in items for number in np.ravel(item["i"])]


def resume(
    build: Callable[[], Any], cuts: Sequence[int], read: Callable[[Any], Iterator[Any]] = iter
) -> Seen:
    """Save and rebuild after each cut, then compare what follows with an uninterrupted run."""
    state, before = None, []
    for cut in [*cuts, None]:
        stream = build()
        if state is not None:
            stream.load_state_dict(state)
        items = read(stream)
        after = numbers(itertools.islice(items, cut))
        state = stream.state_dict()
        before += after if cut is not None else []
    return compare(before, after, numbers(read(build())))


def compare(before: list[int], after: list[int], whole: list[int]) -> Seen:
    if not set(before + after) <= set(whole):
        raise RuntimeError(f"unknown rows among {before + after}")
    if before + after == whole:
        return Seen(False, f"resumes with {_spell(after)}; all {len(whole)} rows once, in order")
    if len(before + after) > len(whole) and (again := [row for row in after if row in before]):
        return Seen(True, f"resumes with {_spell(again)} again; {len(before + after)} rows in all")
    if lost := [row for row in whole if row not in before + after]:
        return Seen(True, f"never delivers {_spell(lost)}; {len(lost)} of {len(whole)} rows lost")
    return Seen(True, f"resumes out of order, with {_spell(after)}")


@contextmanager
def shimkit_warnings() -> Iterator[list[str]]:
    """Collect the messages of the `ShimkitWarning`s issued in a block, once it has ended."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if each.category is ShimkitWarning]


def _spell(rows: list[int]) -> str:
    return "rows " + " ".join(map(str, rows[:3]))
