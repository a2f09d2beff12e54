"""Has the ranks agree on the seeds that each has drawn for itself.

Each rank names a draw by its kind, and by how many of that kind it has shared before. The first
seed that is proposed under a name stands. That takes one call to the job's store, and no waiting.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from shimkit._streams.job import this_job
from shimkit._streams.unseeded import Draw, set_seed

_counts: Counter[tuple[str, int]] = Counter()
_names: dict[int, dict[int, str]] = {}  # By the id of a draw, and by the rank that reads it.
# In place of the store, where one process builds the streams of several ranks.
_proposed: dict[str, int] = {}


def share_seed(draw: Draw, dataset: Any, rank: int, world_size: int) -> bool:
    """Give `draw` the seed that all ranks have, and say whether this rank is sure to have it."""
    names = _names.setdefault(draw["id"], {})
    if rank not in names:
        kind = f"{draw['step']}/{dataset._ex_iterable.num_shards}/{world_size}"
        _counts[kind, rank] += 1
        names[rank] = f"shimkit/seed/{kind}/{_counts[kind, rank]}"
    name, job = names[rank], this_job()
    if job and job.world_size >= world_size:
        set_seed(draw, int(job.store.compare_set(name, "", str(draw["seed"]))))
    elif rank == 0:  # The others take its seed, or raise. A process group may yet come.
        if _proposed.setdefault(name, draw["seed"]) != draw["seed"]:
            set_seed(draw, _proposed[name])
    elif names.get(0, name) in _proposed:
        set_seed(draw, _proposed[names.get(0, name)])
    else:
        return False
    return True


@contextlib.contextmanager
def as_another_rank() -> Iterator[None]:
    """Name the draws of a block as a process would that has shared none yet."""
    counts = _counts.copy()
    _counts.clear()
    try:
        yield
    finally:
        _counts.clear()
        _counts.update(counts)
