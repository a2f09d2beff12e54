"""What the rest of an epoch costs on another number of ranks. One process plays each in turn.

The stream is split by node, read by a `StatefulDataLoader`, and saved half way through its epoch.
"""

import collections
import itertools
import math
import pickle
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import datasets
from datasets.distributed import split_dataset_by_node
from torchdata.stateful_dataloader import StatefulDataLoader

from measure import report
from shimkit._loaders.position import Entry, Layout, Place, Position, Stamp, new_entry, positions_in
from shimkit._loaders.resharing import reshare
from shimkit._loaders.tracker import track

_counts: collections.Counter[str] = collections.Counter()


def is_read(row: dict[str, Any]) -> bool:
    """A filter sees every row that is read. A map can be passed over."""
    _counts["read"] += 1
    return True


def stream_of(rows: int, shards: int, buffer_size: int) -> Any:
    width = 8000 if buffer_size else 8  # So that the buffer outweighs all else in memory.
    table = datasets.Dataset.from_dict({"text": [f"{row:0{width}}" for row in range(rows)]})
    stream = table.to_iterable_dataset(shards).filter(is_read)
    return stream.shuffle(seed=0, buffer_size=buffer_size) if buffer_size else stream


def loader_of(stream: Any, place: Place) -> Any:
    share = split_dataset_by_node(stream, place.rank, place.layout.ranks)
    return StatefulDataLoader(share, place.layout.batch_size)


def run_rank(stream: Any, place: Place, entry: Entry | None, batches: int | None) -> Position:
    loader = loader_of(stream, place)
    track(loader).resume(entry and reshare(loader, place, entry, "benchmark"))
    _counts["trained"] += sum(len(batch["text"]) for batch in itertools.islice(loader, batches))
    return track(loader).position(loader, place, loader.state_dict())


def run_job(
    stream: Any, layout: Layout, entry: Entry | None = None, batches: int | None = None
) -> Entry:
    _counts.clear()
    places = (Place(rank, rank, layout) for rank in range(layout.ranks))
    positions = [run_rank(stream, place, entry, batches) for place in places]
    return new_entry(Stamp(attempt="benchmark", save=1), layout, positions)


def peak_memory(work: Callable[[], object]) -> int:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def change_ranks(old: int, new: int, buffer_size: int) -> None:
    stream = stream_of(48_000, shards=48, buffer_size=buffer_size)
    then, now = (Layout(ranks, 0, 32 // ranks, split="nodes") for ranks in (old, new))
    saved = run_job(stream, then, batches=750)
    run_job(stream, now, saved)
    name = f"{old} to {new} ranks, {'shuffled' if buffer_size else 'in order'}"
    report(f"{name}: rows read over rows trained on", _counts["read"] / _counts["trained"], "<= 2")
    if not buffer_size:
        return

    def resume_an_old_rank() -> None:
        loader = loader_of(stream, Place(0, 0, then))
        loader.load_state_dict(positions_in(saved)[0].state)
        collections.deque(itertools.islice(loader, 50), maxlen=0)

    memory = peak_memory(lambda: run_rank(stream, Place(0, 0, now), saved, batches=50))
    goal = f"about {math.ceil(old / new)}"
    report(
        f"{name}: memory over a resumed old rank's", memory / peak_memory(resume_an_old_rank), goal
    )


def scale(old: int, new: int) -> None:
    def rows_in(shards: list[int]) -> Iterator[dict[str, str]]:
        return ({"text": f"{shard}.{row}"} for shard in shards for row in range(48))

    stream = datasets.IterableDataset.from_generator(rows_in, gen_kwargs={"shards": [*range(old)]})
    stream = stream.filter(is_read)
    then, now = Layout(old, 0, 3, split="nodes"), Layout(new, 0, 4, split="nodes")
    saved = run_job(stream, then, batches=4)
    later = run_job(stream, now, saved, batches=4)
    origins = [each["origin"] for each in later["positions"].values()]
    name = f"{old} to {new} ranks"
    report(f"{name}: rows read in four steps, per rank", _counts["read"] / new, "level")
    report(f"{name}: kB of the next position, per rank", len(pickle.dumps(later)) / new / 1e3)
    report(f"{name}: most old readers on a rank", max(len(each["readers"]) for each in origins))


if __name__ == "__main__":
    for buffer in (0, 500):
        change_ranks(4, 2, buffer)
        change_ranks(2, 4, buffer)
    for old_ranks in (64, 256, 1024):
        scale(old_ranks, old_ranks * 3 // 4)
