from typing import Any

from shimkit._streams.pipeline import MODULE, TRACKER, since_oldest
from shimkit.patches.datasets._kept_split import keep_split, with_split_of
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-interleaving-split",
    topic="rows",
    symptom="Interleaving streams that are split by node gives every rank every row.",
    cause="interleave_datasets() does not pass the split on to its result.",
    cure="Passes it on, unless the result is split again. Warns if the inputs' splits differ.",
    window=since_oldest("4.5.0", fixed="4.6.0"),
    upstream=f"{TRACKER}/issues/7868",
)

keep_split(PATCH)


@PATCH.wraps(MODULE, "_interleave_iterable_datasets")
def pass_the_split_on(upstream: Upstream, datasets: Any, *args: Any, **kwargs: Any) -> Any:
    return with_split_of(datasets, upstream(datasets, *args, **kwargs), PATCH)


@PATCH.reproducer
def interleave_on_two_ranks() -> Seen:
    from datasets import interleave_datasets

    from shimkit._rigs.shares import mix_split_halves

    return mix_split_halves(
        lambda both: interleave_datasets(both, stopping_strategy="all_exhausted")
    )
