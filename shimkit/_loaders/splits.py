"""How a stream is split between the ranks, and what a rank of another split would have read."""

import copy
from typing import Any

from shimkit._loaders.position import Layout, Split
from shimkit._streams.epochs import advance_epoch
from shimkit._streams.pipeline import is_a
from shimkit._streams.readers import streams_in
from shimkit._streams.side_table import SideTable

_whole: SideTable[list[Any]] = SideTable(list)  # By the stream that `shard()` has made of it.


def note_shard(shard: object, whole: object) -> None:
    _whole[shard][:] = [whole]


def split_of(dataset: Any, rank: int, ranks: int) -> Split:
    if is_a(dataset, "IterableDatasetShard"):
        return "rows"
    if _whole.get(dataset):
        return "shards"
    nodes = [stream._distributed for stream in streams_in(dataset)]
    is_by_node = all(each and (each.rank, each.world_size) == (rank, ranks) for each in nodes)
    return "nodes" if nodes and is_by_node else "own"


def _unwrapped(dataset: Any) -> Any:
    return dataset.dataset if is_a(dataset, "IterableDatasetShard") else dataset


def can_rebuild(dataset: Any, old: Layout, now: Layout) -> bool:
    if old.ranks == now.ranks and old.split == now.split:
        return True
    if any(each.split == "own" and each.ranks > 1 for each in (old, now)):
        return False
    return old.readers == 1 or bool(streams_in(_unwrapped(dataset)))


def dataset_of(reader: int, old: Layout, dataset: Any, now: Layout) -> Any:
    """Return what a reader of the old layout read, given the dataset of this rank."""
    dataset = _unwrapped(dataset)
    if not (streams := streams_in(dataset)):
        return dataset
    from datasets.iterable_dataset import DistributedConfig

    rebuilt = copy.deepcopy((_whole.get(dataset) or [dataset])[0])
    if old.split == "shards":
        rebuilt = rebuilt.shard(old.ranks, reader)
    for stream, present in zip(streams_in(rebuilt), streams, strict=True):
        advance_epoch(stream, present.epoch)
        stream._starting_state_dict = None
        if old.split == "nodes":
            stream._distributed = DistributedConfig(rank=reader, world_size=old.ranks)
        elif now.split == "nodes":
            stream._distributed = None
    return rebuilt
