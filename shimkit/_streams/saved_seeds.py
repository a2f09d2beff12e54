"""Takes the seeds that were drawn for a stream's unseeded steps to a resumed job."""

from typing import Any, TypedDict

from shimkit._streams.job import this_rank
from shimkit._streams.side_table import SideTable
from shimkit._streams.unseeded import (
    Draw,
    draws_in,
    follow_new_seeds,
    is_private,
    is_shared,
    set_seed,
)

# Finding them takes a walk over what may be 10,000 shards, and a worker saves after every batch.
_draws_of: SideTable[list[list[Draw]]] = SideTable(list)


class SeedsMark(TypedDict):
    seeds: list[str]  # Not numbers, which in a state count as a position.
    rank: str  # Whose seeds these are, or nothing if they are those of all ranks.


def seeds_of(dataset: Any) -> SeedsMark | None:
    known = _draws_of[dataset._ex_iterable]
    if not known:
        known.append(list(draws_in(dataset._ex_iterable)))
    if not (draws := known[0]):
        return None
    rank = "" if dataset._distributed or any(map(is_shared, draws)) else str(this_rank())
    return SeedsMark(seeds=[str(draw["seed"]) for draw in draws], rank=rank)


def take_seeds(dataset: Any, mark: Any) -> None:
    draws = list(draws_in(dataset._ex_iterable)) if mark else []
    if not draws or len(draws) != len(mark["seeds"]):
        return
    # Ranks that each read an order of their own may all load rank 0's state, and must stay apart.
    if mark["rank"] not in ("", str(this_rank())) and any(map(is_private, draws)):
        return
    for draw, seed in zip(draws, mark["seeds"], strict=True):
        set_seed(draw, int(seed), for_all_ranks=not mark["rank"])
    follow_new_seeds(dataset)
