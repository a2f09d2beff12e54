"""Tells which rows accelerate has added to give all ranks equal batches, where that is certain."""

import math
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

# Their samplers yield as many rows as their length says.
_KNOWN_SAMPLERS = ("builtins", "numpy", "torch", "torchdata", "transformers", "trl")


class Padding(NamedTuple):
    """One step's batches of all ranks, laid end to end. The real rows come first."""

    real_rows: int
    rows: int

    def real_ranks(self, ranks: int) -> int:
        """Return how many ranks, from the first on, hold a real row."""
        return math.ceil(self.real_rows * ranks / self.rows)

    def in_whole_rounds(self, ranks: int) -> "Padding":
        """For a loader's first step, whose rows go round: two rows make [0, 1, 0] and [1, 0, 1].

        Count as real the first batches that hold all rows equally often, as their mean is exact.
        """
        rows = math.lcm(self.real_rows, self.rows // ranks)
        return Padding(rows, self.rows) if rows <= self.rows else self


# By loader, while its current batch is padded. `accelerate-stream-padding` keeps this.
of_streams: weakref.WeakKeyDictionary[Any, Padding] = weakref.WeakKeyDictionary()


def padding_of(loader: Any, ranks: int) -> Padding | None:
    """Describe the current batch of a prepared loader. None if it has no padding that we know."""
    if loader in of_streams:
        return of_streams[loader]
    if ranks == 1 or not loader.end_of_dataloader:
        return None
    if is_dispatched(loader):
        real_rows = loader.remainder
        return Padding(real_rows, math.ceil(real_rows / ranks) * ranks)
    last = last_sampled_batch(loader, ranks)
    return last if last and last.real_rows < last.rows else None


def is_dispatched(loader: Any) -> bool:
    """Say whether rank 0 reads all batches, and shares out the last rows evenly."""
    from accelerate.data_loader import DataLoaderDispatcher

    return isinstance(loader, DataLoaderDispatcher) and not loader._drop_last


def last_sampled_batch(loader: Any, ranks: int) -> Padding | None:
    """Go by the length of the sampler, if torch's own `BatchSampler` cuts it into batches."""
    from accelerate.data_loader import BatchSamplerShard
    from torch.utils.data import BatchSampler

    batches, step_batches = loader.batch_sampler, 1
    if ranks > 1:
        is_padded = type(batches) is BatchSamplerShard and batches.even_batches
        if not is_padded or batches.num_processes != ranks:  # Or model-parallel ranks share rows.
            return None
        batches, step_batches = batches.batch_sampler, 1 if batches.split_batches else ranks
    if type(batches) is not BatchSampler or batches.drop_last:
        return None
    try:
        sampled, stored = len(batches.sampler), len(loader.dataset)
    except (TypeError, NotImplementedError):
        return None
    rows = batches.batch_size * step_batches
    package = getattr(type(batches.sampler).__len__, "__module__", "builtins").partition(".")[0]
    may_pad_itself = stored < sampled < stored + rows
    if may_pad_itself or (sampled != stored and package not in _KNOWN_SAMPLERS):
        return None
    return Padding(sampled % rows or rows, rows)


def gathered_rows(data: Any, use_gather_object: bool) -> int | None:
    """Return how many entries a rank adds to `gather_for_metrics`. None if its tensors differ."""
    lengths = _tensor_lengths(data)
    if is_gathered_as_objects(data, use_gather_object):
        has_length = isinstance(data, list | tuple) or bool(getattr(data, "shape", None))
        return len(data) if has_length else None
    return lengths.pop() if len(lengths) == 1 else None


def is_gathered_as_objects(data: Any, use_gather_object: bool) -> bool:
    return use_gather_object or None in _tensor_lengths(data)


def _tensor_lengths(data: Any) -> set[int | None]:
    """None stands for anything but a tensor."""
    import torch

    if isinstance(data, Mapping):
        data = list(data.values())
    if isinstance(data, list | tuple):
        return {length for each in data for length in _tensor_lengths(each)}
    return {(data.size(0) if data.dim() else 1) if torch.is_tensor(data) else None}
