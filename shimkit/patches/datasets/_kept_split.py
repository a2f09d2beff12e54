"""Gives a concatenation or an interleaving the node split that all of its inputs have.

A program may rely on upstream dropping that split, and split the result again, itself or through
accelerate. So a split that was kept here gives way to any later one.
"""

import sys
from collections.abc import Callable
from typing import Any

from shimkit._streams.mended_pass import Pass, mark_state, track_passes
from shimkit._streams.pipeline import MODULE, shallow_copy
from shimkit._streams.readers import streams_in
from shimkit._streams.steps import is_skip_or_take
from shimkit.patching import Patch, Upstream, warn_once

# A plain string on upstream's record of the split, which every derived dataset copies. Only a
# dataset that would have had no split at all gets one.
_KEPT_BY = "kept_by_shimkit"


def with_split_of(inputs: list[Any], mixed: Any, patch: Patch) -> Any:
    splits = [each._distributed for each in inputs]
    if mixed._distributed or not any(split and split.world_size > 1 for split in splits):
        return mixed
    if any(split != splits[0] for split in splits):
        warn_once(
            "Streams that are not all split by node in the same way are being mixed. datasets "
            "drops their splits, so every rank reads all rows of all of them. Mix the unsplit "
            "streams, and then: mixed = split_dataset_by_node(mixed, rank, world_size)"
        )
        return mixed
    fields = {name: value for name, value in vars(splits[0]).items() if name != _KEPT_BY}
    mixed = sys.modules[MODULE]._split_by_node_iterable_dataset(mixed, **fields)
    setattr(mixed._distributed, _KEPT_BY, patch.id)
    mark_state(mixed, patch)
    return mixed


def keep_split(patch: Patch) -> None:
    """Declare the wrappers that take the kept split back where it would do harm."""

    def unless_resuming(make_pipeline: Callable[[], Any], this_pass: Pass) -> Any:
        dataset = this_pass.dataset
        if _kept_by(dataset) != patch.id or this_pass.may_mend(patch):
            return make_pipeline()
        kept = dataset._distributed, dataset._ex_iterable
        try:
            _drop_split(dataset)
            return make_pipeline()
        finally:
            dataset._distributed, dataset._ex_iterable = kept

    track_passes(patch, lambda step: False, unless_resuming)
    patch.wraps(MODULE, "_split_by_node_iterable_dataset")(_split_again)
    patch.wraps(MODULE, "IterableDataset.shuffle")(_shuffle)
    patch.wraps(MODULE, "IterableDataset.shard")(_shard)
    patch.wraps("accelerate.data_loader", "prepare_data_loader")(_prepare_data_loader)


def _split_again(upstream: Upstream, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    if _kept_by(dataset):
        dataset = _drop_split(shallow_copy(dataset))
    return upstream(dataset, *args, **kwargs)


def _prepare_data_loader(upstream: Upstream, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    for stream in filter(_kept_by, streams_in(getattr(dataloader, "dataset", None))):
        processes = kwargs.get("num_processes", args[1] if len(args) > 1 else None)
        if (processes or sys.modules["accelerate.state"].PartialState().num_processes) > 1:
            _drop_split(stream)
    return upstream(dataloader, *args, **kwargs)


def _shuffle(upstream: Upstream, self: Any, seed: Any = None, *args: Any, **kwargs: Any) -> Any:
    if seed is None and _kept_by(self) and hasattr(self, "_shuffling"):  # Or upstream would raise.
        warn_once(
            "A mix of streams that were split by node is shuffled without a seed. That cannot be "
            "split, so every rank reads every row. Use: mixed = mixed.shuffle(seed=42)"
        )
        self = _drop_split(shallow_copy(self))
    return upstream(self, seed, *args, **kwargs)


def _shard(
    upstream: Upstream, self: Any, num_shards: int, index: int, *args: Any, **kwargs: Any
) -> Any:
    """This may be a second split by rank, or the choice of some part of the data."""
    split = self._distributed
    if _kept_by(self) and (num_shards, index) == (split.world_size, split.rank):
        warn_once(
            f"shard({num_shards}, {index}) is called on a mix of streams that were split by node, "
            f"and {_kept_by(self)} has kept that split. If each rank passes its own number here, "
            f"only 1/{num_shards} of the rows are read: remove the call to shard()."
        )
    return upstream(self, num_shards, index, *args, **kwargs)


def _kept_by(dataset: Any) -> str:
    return getattr(getattr(dataset, "_distributed", None), _KEPT_BY, "")


def _drop_split(dataset: Any) -> Any:
    """Make a dataset what it would have been without the kept split."""
    dataset._distributed, dataset._ex_iterable = None, _built_unsplit(dataset._ex_iterable)
    return dataset


def _built_unsplit(step: Any) -> Any:
    """A skip or take notes whether its stream was split. Undo that, down to the mix."""
    if not hasattr(step, "ex_iterable"):
        return step
    changes = {"split_when_sharding": True} if is_skip_or_take(step) else {}
    return shallow_copy(step, ex_iterable=_built_unsplit(step.ex_iterable), **changes)
