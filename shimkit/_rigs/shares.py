"""What the reproducers of lost and doubled rows share."""

import functools
from collections.abc import Callable
from typing import Any

from shimkit._core.patch import Seen
from shimkit._rigs.reproducing import judge
from shimkit._rigs.streams import ROWS, numbers, source

_Split = Callable[[Any], Any]


def on_two_ranks(build: Callable[[_Split], Any]) -> list[list[int]]:
    """Return each rank's rows. `build` is given that rank's `split_dataset_by_node`."""
    from datasets.distributed import split_dataset_by_node

    splits = [functools.partial(split_dataset_by_node, rank=rank, world_size=2) for rank in (0, 1)]
    return [numbers(build(split)) for split in splits]


def count_rows(shares: list[list[int]], wanted: int) -> Seen:
    """Report health if the readers together have `wanted` rows, each once."""
    rows = [row for share in shares for row in share]
    doubled = len(rows) - len(set(rows))
    text = f"{len(rows)} rows are delivered, of {wanted} due; {doubled} come twice"
    return judge((len(rows), doubled), healthy=(wanted, 0), faulty=bool(rows), text=text)


def mix_split_halves(mix: Callable[[list[Any]], Any]) -> Seen:
    def build(split: _Split) -> Any:
        return mix([split(source(4).shard(2, half)) for half in (0, 1)])

    return count_rows(on_two_ranks(build), ROWS)
