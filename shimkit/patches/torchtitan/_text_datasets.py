"""The guard up to torchtitan 0.3, whose datasets loop with `while True`."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from shimkit._shards.collectives import rank_and_world_size
from shimkit._shards.message import Reporter
from shimkit.patches.torchtitan._spin import Streak, reporter_at
from shimkit.patching import Upstream


@dataclass
class _Reading:
    samples: int = 0
    passes: int = 0
    streak: Streak = field(default_factory=Streak)


# By the dataset's id, as a subclass may not be hashable. Its open iterators share the entry.
_readings: WeakValueDictionary[int, _Reading] = WeakValueDictionary()


def remember_rank(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> None:
    upstream(self, *args, **kwargs)
    given = inspect.signature(upstream).bind(self, *args, **kwargs).arguments
    # Plain data on the dataset, so that it reaches spawned workers.
    self._shimkit_place = (given.get("dp_rank", 0), given.get("dp_world_size", 1))


def count_samples(upstream: Upstream, self: Any) -> Iterator[Any]:
    reading = _readings.setdefault(id(self), _Reading())
    reading.streak = Streak()
    is_resumed = self._sample_idx or getattr(self._data, "_starting_state_dict", None)
    for sample in upstream(self):
        reading.samples += 1
        yield sample
    if not (reading.samples or is_resumed or _worker()):
        _reporter(self).warn(0, "That is harmless if this finite dataset is not for training.")


def stop_spinning(upstream: Upstream, self: Any) -> Any:
    """Runs as each pass begins."""
    if self.infinite and (reading := _readings.get(id(self))):
        # A tiny shard takes several passes to fill one sample, so a growing buffer is progress.
        buffer = getattr(self, "_inputs_buffer", None) or getattr(self, "_token_buffer", ())
        epoch = getattr(self._data, "epoch", getattr(self, "_epoch", reading.passes))
        reading.passes += 1
        streak = reading.streak
        streak.begin_pass(epoch, (reading.samples, len(buffer)))
        # A table keeps its rows, so only its first pass, after a resume, can differ from the rest.
        # A subclass may pick other rows in each.
        is_built_in = type(self).__module__.startswith("torchtitan.")
        is_table = is_built_in and hasattr(self._data, "__len__")
        if streak.is_hopeless() or (streak.passes >= 2 and is_table):
            reader = _worker() or "This data-parallel rank"
            detail = f"{reader} got no sample from {streak.passes} passes in a row."
            raise _reporter(self).error(streak.first_epoch, detail)
    return upstream(self)


def _reporter(dataset: Any) -> Reporter:
    return reporter_at(getattr(dataset, "_shimkit_place", None) or rank_and_world_size())


def _worker() -> str:
    """Name this process if it is one of several workers."""
    from torch.utils.data import get_worker_info

    info = get_worker_info()
    return f"Worker {info.id} of {info.num_workers}" if info and info.num_workers > 1 else ""
