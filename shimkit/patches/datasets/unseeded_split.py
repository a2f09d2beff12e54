from typing import Any

from shimkit._streams.job import this_job
from shimkit._streams.pipeline import MODULE, TRACKER, since_oldest, steps
from shimkit._streams.readers import streams_in
from shimkit._streams.shared_seeds import share_seed
from shimkit._streams.steps import random_state
from shimkit._streams.unseeded import (
    Draw,
    draws_in,
    follow_new_seeds,
    is_private,
    state_of,
    track_draws,
)
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-unseeded-split",
    topic="rows",
    symptom="Under split_dataset_by_node, a shuffle or a random interleaving without a seed gives "
    "some rows to several ranks, and others to none.",
    cause="Each rank takes its part of a different order. Up to 4.5.0, upstream refuses that, "
    "unless the shuffle is inside a mix.",
    cure="Gives all ranks the seed that the first has drawn, through the process group's store and "
    "without a collective. Raises where there is no process group.",
    window=since_oldest(),
    upstream=f"{TRACKER}/issues/5696",
)

track_draws(PATCH)


def _agree(dataset: Any) -> list[Draw]:
    """Share the seeds on which the node split depends, and return those that could not be."""
    split, root = dataset._distributed, dataset._ex_iterable
    draws = list(filter(is_private, draws_in(root))) if split and split.world_size > 1 else []
    if not draws:
        return []
    if shuffling := getattr(dataset, "_shuffling", None):
        in_use = {random_state(shuffling)}  # Up to 4.5.0, the last shuffle's is for all steps.
    else:  # Ranks that take turns at the rows depend on each generator that is still there.
        takes_turns = dataset.num_shards == root.num_shards
        in_use = set(map(random_state, steps(root))) if takes_turns else set()
    draws = [each for each in draws if each["reorders_shards"] or state_of(each["seed"]) in in_use]
    failed = [each for each in draws if not share_seed(each, dataset, split.rank, split.world_size)]
    if follow_new_seeds(dataset) and dataset._starting_state_dict is None:
        dataset._prepare_ex_iterable_for_iteration()  # An interleaving's state holds its seed.
    return failed


@PATCH.wraps(MODULE, "IterableDataset.__init__")
def agree_when_built(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> None:
    """As early as this, because a worker cannot, and the stream may be hidden from its loader."""
    upstream(self, *args, **kwargs)
    _agree(self)


def _agree_or_raise(dataset: Any) -> None:
    for draw in _agree(dataset):
        raise RuntimeError(
            f"A {draw['step']} without a seed is split between {dataset._distributed.world_size} "
            "ranks, so some rows would reach several ranks and others none. There is no "
            f"torch.distributed process group of that size here, in which {PATCH.id} could share "
            "a seed. Pass the same seed on all ranks, as in shuffle(seed=42)."
        )


@PATCH.wraps(MODULE, "IterableDataset.__iter__")
@PATCH.wraps(MODULE, "IterableDataset.iter")
def agree_before_pass(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    _agree_or_raise(self)
    return upstream(self, *args, **kwargs)


@PATCH.wraps("torch.utils.data.dataloader", "_BaseDataLoaderIter.__init__")
def agree_before_loading(upstream: Upstream, self: Any, loader: Any) -> Any:
    for stream in streams_in(loader.dataset):
        _agree_or_raise(stream)
    return upstream(self, loader)


def _agree_in_job(dataset: Any) -> None:
    if (job := this_job()) and job.world_size > 1:
        for draw in filter(is_private, draws_in(dataset._ex_iterable)):
            share_seed(draw, dataset, job.rank, job.world_size)
        follow_new_seeds(dataset)


@PATCH.wraps(MODULE, "IterableDataset.shard", outside=("datasets-unseeded-split",))
def agree_before_sharding(
    upstream: Upstream, self: Any, num_shards: int, index: int, *args: Any, **kwargs: Any
) -> Any:
    """accelerate splits a stream this way, and so do some jobs. Others draw a random sample."""
    job = this_job()
    if job and job.has_part(index, num_shards):
        _agree_in_job(self)
    return upstream(self, num_shards, index, *args, **kwargs)


@PATCH.wraps("accelerate.data_loader", "IterableDatasetShard.__init__")
def agree_before_taking_turns(
    upstream: Upstream, self: Any, dataset: Any, *args: Any, **kwargs: Any
) -> Any:
    for stream in streams_in(dataset):
        _agree_in_job(stream)
    return upstream(self, dataset, *args, **kwargs)


@PATCH.reproducer
def shuffle_on_two_ranks_without_a_seed() -> Seen:
    from datasets import concatenate_datasets

    from shimkit._rigs.shares import count_rows, on_two_ranks
    from shimkit._rigs.streams import generated

    # Inside a mix, so that releases up to 4.5.0 do not refuse it.
    rows = on_two_ranks(lambda split: split(concatenate_datasets([generated(100).shuffle()])))
    return count_rows(rows, 100)
