from typing import Any

from shimkit._streams.pipeline import MODULE, since_oldest
from shimkit.patches.datasets._kept_split import keep_split, with_split_of
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-concatenation-split",
    topic="rows",
    symptom="Concatenating streams that are split by node gives every rank every row.",
    cause="concatenate_datasets() does not pass the split on to its result.",
    cure="Passes it on, unless the result is split again. Warns if the inputs' splits differ.",
    window=since_oldest("5.1.0", fixed="5.2.0"),
)

keep_split(PATCH)


@PATCH.wraps(MODULE, "_concatenate_iterable_datasets")
def pass_the_split_on(upstream: Upstream, dsets: Any, *args: Any, **kwargs: Any) -> Any:
    return with_split_of(dsets, upstream(dsets, *args, **kwargs), PATCH)


@PATCH.reproducer
def concatenate_on_two_ranks() -> Seen:
    from datasets import concatenate_datasets

    from shimkit._rigs.shares import mix_split_halves

    return mix_split_halves(concatenate_datasets)
