from typing import Any

from shimkit._streams.mended_pass import starting_pass, track_passes
from shimkit._streams.pipeline import (
    CONCATENATION,
    MODULE,
    TRACKER,
    since_oldest,
    steps,
    worker_info,
)
from shimkit._streams.steps import COLUMN_CONCATENATION, SKIP, TAKE, is_skip_or_take, shards_of
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-idle-workers",
    topic="rows",
    symptom="With more DataLoader workers than shards, take(n) and skip(n) count fewer than n. "
    "Up to 4.5.0, a concatenation also loses shards, as does an interleaving before 4.3.0.",
    cause="Workers beyond the number of shards are stopped, yet they are dealt their part. The "
    "smallest input sets that number for a mixed stream.",
    cure="Deals only to the workers that run.",
    window=since_oldest("5.0.1", fixed="5.1.0"),
    upstream=f"{TRACKER}/issues/7792",
    needs=("torch", "torchdata"),
)

_DEALING_STEPS = (
    SKIP,
    TAKE,
    CONCATENATION,
    COLUMN_CONCATENATION,
    "CyclingMultiSourcesExamplesIterable",
    "RandomlyCyclingMultiSourcesExamplesIterable",
)


def deal_to_running_workers(
    upstream: Upstream, self: Any, num_shards: int, index: int, *args: Any, **kwargs: Any
) -> Any:
    share, this_pass = upstream(self, num_shards, index, *args, **kwargs), starting_pass()
    if not (this_pass and worker_info() and index < self.num_shards < num_shards):
        return share
    full_share = upstream(self, self.num_shards, index, *args, **kwargs)
    is_short = _contents(share) != _contents(full_share)
    return full_share if is_short and this_pass.may_mend(PATCH) else share


def _contents(share: Any) -> tuple[list[int], list[int]]:
    """Return which shards a share has, and how many rows it skips and takes."""
    return list(map(id, shards_of(share))), [step.n for step in steps(share) if hasattr(step, "n")]


def _has_idle_workers(step: Any) -> bool:
    worker = (is_skip_or_take(step) or hasattr(step, "ex_iterables")) and worker_info()
    return bool(worker and step.num_shards < worker.num_workers)


for _name in _DEALING_STEPS:
    PATCH.wraps(MODULE, f"{_name}.shard_data_sources")(deal_to_running_workers)
track_passes(PATCH, _has_idle_workers)


@PATCH.reproducer
def take_from_one_shard_with_two_workers() -> Seen:
    from shimkit._rigs.shares import count_rows
    from shimkit._rigs.streams import loader, numbers, source

    return count_rows([numbers(loader(source(1).take(10), workers=2))], 10)
