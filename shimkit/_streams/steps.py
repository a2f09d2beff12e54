"""What the steps of a `datasets` pipeline do when it is shared out or shuffled."""

from typing import Any

from shimkit._streams.pipeline import CONCATENATION, inputs, is_a, steps

SHUFFLE = "BufferShuffledExamplesIterable"
SKIP = "SkipExamplesIterable"
TAKE = "TakeExamplesIterable"
COLUMN_CONCATENATION = "HorizontallyConcatenatedMultiSourcesExamplesIterable"
PREPARE = "IterableDataset._prepare_ex_iterable_for_iteration"


def is_skip_or_take(step: Any) -> bool:
    return hasattr(step, "split_when_sharding")  # Quicker than is_a(): every save asks every step.


def keeps_shard_order(step: Any) -> bool:
    """Say whether a request to shuffle the shards would reach a `skip` or `take` that refuses."""
    if is_skip_or_take(step) and step.block_sources_order_when_shuffling:
        return True
    if is_a(step, CONCATENATION) or is_a(step, COLUMN_CONCATENATION):
        return False
    return any(map(keeps_shard_order, inputs(step)))


def shards_of(root: Any) -> list[Any]:
    """Return what the sources will open, in order: file names, or whatever else they list."""
    lists = (value for step in steps(root) for value in getattr(step, "kwargs", {}).values())
    return [shard for value in lists if isinstance(value, list) for shard in value]


def random_state(step: Any) -> str:
    """Return the seeded state of a step that draws random numbers, and otherwise nothing."""
    bits = getattr(getattr(step, "generator", None), "bit_generator", None)
    return "" if bits is None else str(bits.state)
