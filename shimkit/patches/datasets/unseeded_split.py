import contextlib
import os
from typing import Any, NamedTuple

from shimkit._streams.pipeline import MODULE, TRACKER, since_oldest, steps, worker_info
from shimkit._streams.readers import Reading, before_reading
from shimkit._streams.steps import keeps_shard_order, random_state
from shimkit.patching import Patch, Seen, Upstream, warn_once

PATCH = Patch(
    "datasets-unseeded-split",
    topic="rows",
    symptom="Under split_dataset_by_node, a shuffle or a random interleaving without a seed gives "
    "some rows to several ranks, and others to none.",
    cause="Each rank takes its part of a different order. Only up to 4.5.0 does upstream refuse "
    "that, and only for a shuffle that is not inside a mix.",
    cure="Warns, and says to pass a seed.",
    window=since_oldest(),
    warns_only=True,
    upstream=f"{TRACKER}/issues/5696",
)


class _Unseeded(NamedTuple):
    name: str
    remedy: str
    reorders_shards: bool
    process_id: int


_unseeded: dict[str, _Unseeded] = {}  # By the generator's state, which copies of the step keep.


@PATCH.wraps(MODULE, "IterableDataset.shuffle")
def note_shuffle(
    upstream: Upstream,
    self: Any,
    seed: Any = None,
    generator: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    shuffled = upstream(self, seed, generator, *args, **kwargs)
    if seed is None and generator is None:
        below = self._ex_iterable
        # Up to 4.5.0, the order of the shards is the dataset's business, and a mix forgets it.
        reorders = not (hasattr(self, "_shuffling") or keeps_shard_order(below))
        remedy = "dataset.shuffle(seed=42)"
        with contextlib.suppress(NotImplementedError):  # A source that no node split can take.
            _note(shuffled, "shuffle", remedy, reorders_shards=reorders and below.num_shards > 1)
    return shuffled


@PATCH.wraps(MODULE, "_interleave_iterable_datasets")
def note_interleaving(
    upstream: Upstream,
    datasets: Any,
    probabilities: Any = None,
    seed: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    mixed = upstream(datasets, probabilities, seed, *args, **kwargs)
    if seed is None and probabilities is not None:
        remedy = "interleave_datasets(streams, probabilities, seed=42)"
        _note(mixed, "random interleaving", remedy, reorders_shards=False)
    return mixed


def _note(dataset: Any, name: str, remedy: str, *, reorders_shards: bool) -> None:
    if state := random_state(dataset._ex_iterable):
        _unseeded[state] = _Unseeded(name, remedy, reorders_shards, os.getpid())


def warn_of_unseeded_step(reading: Reading) -> None:
    dataset, split = reading.dataset, reading.dataset._distributed
    is_reseeded = getattr(
        dataset, "_shuffling", None
    )  # Up to 4.5.0, the last seed is for all steps.
    if not (_unseeded and split and split.world_size > 1) or is_reseeded:
        return
    is_split_by_shards = dataset.num_shards < dataset._ex_iterable.num_shards
    # Ranks that were forked from the process that drew the seed all have the same one.
    this_rank = (os.getpid(), os.getppid() if worker_info() else None)
    for step in steps(dataset._ex_iterable):
        found = _unseeded.get(random_state(step))
        if not found or found.process_id not in this_rank:
            continue
        if found.reorders_shards or not is_split_by_shards:
            missed = (1 - 1 / split.world_size) ** split.world_size
            warn_once(
                f"A {found.name} without a seed is split between {split.world_size} ranks, and "
                f"each takes its part of a different order. About {missed:.0%} of the rows reach "
                f"no rank, and others reach several. Give all ranks the same seed: {found.remedy}"
            )


before_reading(PATCH, warn_of_unseeded_step)


@PATCH.reproducer
def shuffle_on_two_ranks_without_a_seed() -> Seen:
    from datasets import concatenate_datasets

    from shimkit._rigs.shares import on_two_ranks, was_warned
    from shimkit._rigs.streams import ROWS, shimkit_warnings, source

    # Inside a mix, so that releases up to 4.5.0 do not refuse it.
    with shimkit_warnings() as warned:
        first, second = on_two_ranks(
            lambda split: split(concatenate_datasets([source().shuffle()]))
        )
    lost = ROWS - len({*first, *second})
    return was_warned(warned, f"{lost} of {ROWS} rows reach neither rank", is_harmed=lost > 0)
