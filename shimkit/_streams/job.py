"""The job's process group, for the little that the ranks' streams have to tell each other."""

import sys
from typing import Any, NamedTuple

from shimkit._streams.pipeline import worker_info


class Job(NamedTuple):
    store: Any
    rank: int
    world_size: int

    def has_part(self, part: int, parts: int) -> bool:
        """Say whether that is this rank's part, in a split between the ranks or groups of them."""
        if parts < 2 or self.world_size % parts:
            return False
        return part in (self.rank % parts, self.rank // (self.world_size // parts))


def this_job() -> Job | None:
    """Return None without a process group, and in a worker, which must not use its parent's."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()) or worker_info():
        return None
    return Job(dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size())
