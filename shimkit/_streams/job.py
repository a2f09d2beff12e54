"""The job's process group, for the little that the ranks' streams have to tell each other."""

import datetime
import os
import sys
from collections import Counter
from typing import Any, NamedTuple

from shimkit._streams.pipeline import worker_info

_PATIENCE = datetime.timedelta(seconds=60)  # Only a call that some ranks never make needs it.
_calls: Counter[str] = Counter()


class Job(NamedTuple):
    store: Any
    rank: int
    world_size: int

    def has_part(self, part: int, parts: int) -> bool:
        """Say whether that is this rank's part, in a split between the ranks or groups of them."""
        if parts < 2 or self.world_size % parts:
            return False
        return part in (self.rank % parts, self.rank // (self.world_size // parts))

    def gather(self, name: str, number: int) -> set[int] | None:
        """Return the numbers that the ranks pass to this call, or None if some do not make it."""
        _calls[name] += 1
        keys = [f"shimkit/{name}/{_calls[name]}/{rank}" for rank in range(self.world_size)]
        self.store.set(keys[self.rank], str(number))
        try:
            self.store.wait(keys, _PATIENCE)
        except RuntimeError:
            return None
        return set(map(int, self.store.multi_get(keys)))


def this_rank() -> int:
    """Return the rank of this process or, in a worker, of its parent."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return int(dist.get_rank())
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def this_job() -> Job | None:
    """Return None without a process group, and in a worker, which must not use its parent's."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()) or worker_info():
        return None
    return Job(dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size())
