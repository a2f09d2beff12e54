"""Gives a concatenation or an interleaving the node split that all of its inputs have.

A program may rely on upstream dropping that split, and split the result again, itself or through
accelerate. So a split that was kept here gives way to any later one.
"""

import sys
from collections.abc import Callable
from typing import Any

from shimkit._streams.job import this_job
from shimkit._streams.mended_pass import Pass, mark_state, track_passes
from shimkit._streams.pipeline import MODULE, shallow_copy
from shimkit._streams.readers import streams_in
from shimkit.patching import Patch, Upstream, is_applied, warn_once

# A plain string on upstream's record of the split, which every derived dataset copies. Only a
# dataset that would have had no split at all gets one.
_KEPT_BY = "kept_by_shimkit"
# In place of False, on a skip or take that is after a split only because the split was kept. This
# attribute is the only place that survives upstream's rebuilding of the step.
_AFTER_KEPT_SPLIT = ""
_UNLIKE_SPLITS = (
    "Streams that are not all split by node in the same way are being mixed. datasets drops their "
    "splits, and {} cannot keep them, so every rank reads all rows of all of them. Mix the "
    "unsplit streams, and then: mixed = split_dataset_by_node(mixed, rank, world_size)"
)


def with_split_of(inputs: list[Any], mixed: Any, patch: Patch) -> Any:
    splits = [each._distributed for each in inputs]
    if mixed._distributed or not any(split and split.world_size > 1 for split in splits):
        return mixed
    if any(split != splits[0] for split in splits):
        warn_once(_UNLIKE_SPLITS.format(patch.id), key=_UNLIKE_SPLITS)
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
    patch.wraps(MODULE, "_concatenate_iterable_datasets")(_concatenate)
    patch.wraps(MODULE, "_interleave_iterable_datasets")(_interleave)
    patch.wraps(MODULE, "IterableDataset.skip")(_skip_or_take)
    patch.wraps(MODULE, "IterableDataset.take")(_skip_or_take)
    patch.wraps(MODULE, "IterableDataset.repeat")(_repeat)
    patch.wraps(MODULE, "IterableDataset.shuffle")(_shuffle)
    patch.wraps(MODULE, "IterableDataset.shard", outside=("datasets-unseeded-split",))(_shard)
    patch.wraps("accelerate.data_loader", "prepare_data_loader")(_prepare_data_loader)


def _split_again(upstream: Upstream, dataset: Any, *args: Any, **kwargs: Any) -> Any:
    return upstream(_without_kept_split(dataset), *args, **kwargs)


def _prepare_data_loader(upstream: Upstream, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    for stream in filter(_kept_by, streams_in(getattr(dataloader, "dataset", None))):
        processes = kwargs.get("num_processes", args[1] if len(args) > 1 else None)
        if (processes or sys.modules["accelerate.state"].PartialState().num_processes) > 1:
            _drop_split(stream)
    return upstream(dataloader, *args, **kwargs)


def _concatenate(upstream: Upstream, dsets: Any, *args: Any, **kwargs: Any) -> Any:
    return upstream(_inputs_to_mix(dsets), *args, **kwargs)


def _interleave(upstream: Upstream, datasets: Any, *args: Any, **kwargs: Any) -> Any:
    return upstream(_inputs_to_mix(datasets), *args, **kwargs)


def _inputs_to_mix(inputs: list[Any]) -> list[Any]:
    """From 4.6.0 on, an interleaving refuses inputs whose splits differ."""
    if any(map(_kept_by, inputs)) and any(i._distributed != inputs[0]._distributed for i in inputs):
        warn_once(_UNLIKE_SPLITS.format(max(map(_kept_by, inputs))), key=_UNLIKE_SPLITS)
        return list(map(_without_kept_split, inputs))
    return inputs


def _skip_or_take(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = upstream(self, *args, **kwargs)
    if _kept_by(self):
        result._ex_iterable.split_when_sharding = _AFTER_KEPT_SPLIT
    return result


def _repeat(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    if _kept_by(self) and "num_shards" not in vars(sys.modules[MODULE].RepeatExamplesIterable):
        warn_once(
            "A mix of streams that were split by node is repeated. Before datasets 4.0.0 that "
            f"cannot be split, so {_kept_by(self)} drops the split, and every rank reads every "
            "row. Loop over the mix instead."
        )
        self = _without_kept_split(self)
    return upstream(self, *args, **kwargs)


def _shuffle(
    upstream: Upstream,
    self: Any,
    seed: Any = None,
    generator: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    would_raise = seed is None and _kept_by(self) and hasattr(self, "_shuffling")
    if would_raise and generator is not None:
        seed = 0  # Beside a generator, upstream only checks that there is one.
    elif would_raise and not is_applied("datasets-unseeded-split"):
        warn_once(
            "A mix of streams that were split by node is shuffled without seed=. Before datasets "
            f"4.6.0 that cannot be split, so {_kept_by(self)} drops the split, and every rank "
            "reads every row. Use: mixed = mixed.shuffle(seed=42)"
        )
        self = _without_kept_split(self)
    return upstream(self, seed, generator, *args, **kwargs)


def _shard(
    upstream: Upstream, self: Any, num_shards: int, index: int, *args: Any, **kwargs: Any
) -> Any:
    """This may be a second split by rank, or the choice of some part of the data."""
    split, job = self._distributed, this_job()
    may_be_by_rank = _kept_by(self) and num_shards == split.world_size
    indices = job.gather("shard", index) if job and may_be_by_rank else None
    if indices and len(indices) > 1:
        self = _without_kept_split(self)
    elif may_be_by_rank and not indices and index == split.rank:
        warn_once(
            f"shard({num_shards}, {index}) is called on a mix of streams that were split by node, "
            f"and {_kept_by(self)} has kept that split. If each rank passes its own number here, "
            f"only 1/{num_shards} of the rows are read: remove the call to shard()."
        )
    return upstream(self, num_shards, index, *args, **kwargs)


def _kept_by(dataset: Any) -> str:
    return getattr(getattr(dataset, "_distributed", None), _KEPT_BY, "")


def _without_kept_split(dataset: Any) -> Any:
    return _drop_split(shallow_copy(dataset)) if _kept_by(dataset) else dataset


def _drop_split(dataset: Any) -> Any:
    """Make a dataset what it would have been without the kept split."""
    dataset._distributed, dataset._ex_iterable = None, _built_unsplit(dataset._ex_iterable)
    return dataset


def _built_unsplit(step: Any) -> Any:
    """A skip or take notes whether its stream was split. Undo that, also in a mix of mixes."""
    if hasattr(step, "ex_iterables"):
        return shallow_copy(step, ex_iterables=list(map(_built_unsplit, step.ex_iterables)))
    if not hasattr(step, "ex_iterable"):
        return step
    step = shallow_copy(step, ex_iterable=_built_unsplit(step.ex_iterable))
    if getattr(step, "split_when_sharding", None) == _AFTER_KEPT_SPLIT:
        step.split_when_sharding = True
    return step
