"""Tells which evaluation batch ends in a row that `DistributedSampler` has repeated.

That sampler gives a rank at most one such row, as its last. Nothing here looks at a batch.
"""

import contextlib
import re
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from shimkit.patching import Upstream, temporarily

# The modules whose loaders and samplers are known to keep to that. Lightning's wraps the user's.
_KNOWN = re.compile(r"torch\.utils\.data\.|torchdata\.|lightning.fabric\.utilities\.distributed")

_COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "reduce"),
    *("gather", "gather_object", "broadcast", "broadcast_object_list"),
)


@dataclass
class _Pass:
    """How each counter, which is a logged key or a metric, has been fed so far."""

    last_steps: dict[Hashable, int] = field(default_factory=dict)
    irregular: set[Hashable] = field(default_factory=set)


_passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()


@dataclass
class Step:
    """One step over a loader that ends in padding on this rank."""

    loader: Any
    index: int
    rows: int
    is_padded: bool
    so_far: _Pass
    collectives: int = 0  # The program's own, counted in the padded step.

    @property
    def is_only_padding(self) -> bool:
        """Once the program has met its peers, a scalar may be of any rank's rows."""
        return self.is_padded and self.rows == 1 and not self.collectives

    def holds_padding(self, counter: Hashable, *, keeps_to_rows: bool, is_scalar: bool) -> bool:
        """Say whether a counter gets the padding now. Call it in every step.

        One that was ever given another number of rows than its batch had is left alone: it may
        be fed from all ranks, or by a program that drops the padding itself. So is a scalar that
        has missed a step, as it may be a total of several batches.
        """
        has_missed_a_step = self.so_far.last_steps.get(counter, -1) < self.index - 1
        self.so_far.last_steps[counter] = self.index
        if not keeps_to_rows or (is_scalar and has_missed_a_step):
            self.so_far.irregular.add(counter)
        return self.is_padded and counter not in self.so_far.irregular

    @contextlib.contextmanager
    def running(self, results: Any) -> Iterator[None]:
        """Count the collectives, except those that `self.log` makes through `results`."""
        import torch.distributed as dist

        def count(collective: Upstream, *args: Any, **kwargs: Any) -> Any:
            self.collectives += 1
            return collective(*args, **kwargs)

        def log_uncounted(log: Upstream, *args: Any, **kwargs: Any) -> None:
            before = self.collectives
            log(*args, **kwargs)
            self.collectives = before

        with contextlib.ExitStack() as stack:
            if self.is_padded:
                stack.enter_context(temporarily(results, "log", log_uncounted))
                for name in _COLLECTIVES:
                    stack.enter_context(temporarily(dist, name, count))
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
    so_far = _passes.setdefault(loop, _Pass())
    if batch_idx == 0:
        so_far.last_steps.clear()
        so_far.irregular.clear()
    left = sampler.num_samples - batch_idx * batches.batch_size
    is_last = 0 < left <= batches.batch_size
    return Step(loader, batch_idx, min(left, batches.batch_size), is_last, so_far)


def _is_known(iterable: Any) -> bool:
    iterate = getattr(iterable.__class__, "__iter__", None)
    return bool(_KNOWN.match(getattr(iterate, "__module__", None) or ""))


def _pads_this_rank(sampler: Any, world_size: int) -> bool:
    from torch.utils.data import DistributedSampler

    if not isinstance(sampler, DistributedSampler) or sampler.num_replicas > world_size:
        return False
    last_place = sampler.rank + (sampler.num_samples - 1) * sampler.num_replicas
    return bool(len(sampler.dataset) <= last_place < sampler.total_size)
