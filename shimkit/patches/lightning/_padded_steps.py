"""Tells which evaluation batch ends in a row that `DistributedSampler` has repeated.

That sampler gives a rank at most one such row, as its last. Nothing here looks at a batch.
"""

import contextlib
import re
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from shimkit.patching import Upstream, temporarily

# The modules whose loaders and samplers are known to keep to that. Lightning's wraps the user's.
_KNOWN = re.compile(r"torch\.utils\.data\.|torchdata\.|lightning.fabric\.utilities\.distributed")

_irregular: weakref.WeakKeyDictionary[Any, set[Hashable]] = weakref.WeakKeyDictionary()


@dataclass
class Step:
    """One step over a loader that ends in padding on this rank."""

    loader: Any
    rows: int
    is_padded: bool
    irregular: set[Hashable]  # The keys and metrics that have not kept to the rows in this pass.
    is_only_padding: bool = False  # So far, all that the step has computed is of the repeated row.

    def holds_padding(self, counter: Hashable, *, keeps_to_rows: bool) -> bool:
        """Say whether a key or a metric gets the padding now. Call it in every step.

        One that was ever given another number of rows than its batch had is left alone: it may
        be fed from all ranks, or by a program that drops the padding itself.
        """
        if not keeps_to_rows:
            self.irregular.add(counter)
        return self.is_padded and counter not in self.irregular

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Keep `is_only_padding`: once the program gathers, a scalar may be of any rank's rows."""
        import torch.distributed as dist

        def note(gather: Upstream, *args: Any, **kwargs: Any) -> Any:
            self.is_only_padding = False
            return gather(*args, **kwargs)

        self.is_only_padding = self.is_padded and self.rows == 1
        with contextlib.ExitStack() as stack:
            for name in ("all_gather", "all_gather_object") if self.is_only_padding else ():
                stack.enter_context(temporarily(dist, name, note))
            yield


def step_of(loop: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> Step | None:
    """Return None unless it is certain that this rank's loader ends in padding."""
    loaders = loop._combined_loader.flattened
    if dataloader_iter is not None or not (loop._is_sequential or len(loaders) == 1):
        return None
    loader = loaders[dataloader_idx]
    batches: Any = getattr(loader, "batch_sampler", None)
    sampler: Any = getattr(batches, "sampler", None)
    if not (all(map(_is_known, (loader, batches, sampler))) and getattr(loader, "in_order", True)):
        return None
    if not _pads_this_rank(sampler, loop.trainer.world_size):
        return None
    irregular = _irregular.setdefault(loop, set())
    if batch_idx == 0:
        irregular.clear()
    left = sampler.num_samples - batch_idx * batches.batch_size
    is_last = 0 < left <= batches.batch_size
    return Step(loader, min(left, batches.batch_size), is_last, irregular)


def _is_known(iterable: Any) -> bool:
    iterate = getattr(iterable.__class__, "__iter__", None)
    return bool(_KNOWN.match(getattr(iterate, "__module__", None) or ""))


def _pads_this_rank(sampler: Any, world_size: int) -> bool:
    from torch.utils.data import DistributedSampler

    if not isinstance(sampler, DistributedSampler) or sampler.num_replicas > world_size:
        return False
    last_place = sampler.rank + (sampler.num_samples - 1) * sampler.num_replicas
    return bool(len(sampler.dataset) <= last_place < sampler.total_size)
