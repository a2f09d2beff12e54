"""Evaluations under accelerate whose rows are their own numbers, so that each can be counted."""

from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import torch

from shimkit._rigs.ranks import results_of, run_ranks


class Numbers(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """A stream of the numbers below `count`, which loader workers share out in turn."""

    def __init__(self, count: int, as_row: Callable[[int], Any] = int) -> None:
        self.count, self.as_row = count, as_row

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        start, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(self.as_row, range(start, self.count, step))


def accelerator(**loader_options: Any) -> Any:
    config = accelerate.DataLoaderConfiguration(**loader_options)
    return accelerate.Accelerator(cpu=True, dataloader_config=config)


def gather_on_ranks(
    ranks: int,
    dataset: Any,
    gather: Callable[[Any, Any], Any] = lambda own, rows: own.gather_for_metrics(rows),
    *,
    sampler: Any = None,
    dispatch_batches: bool | None = None,
) -> list[int]:
    """Return all that rank 0 gathers in one pass, with two rows a batch."""

    def evaluate(rank: int) -> list[int]:
        own = accelerator(dispatch_batches=dispatch_batches)
        loader = own.prepare(torch.utils.data.DataLoader(dataset, 2, sampler=sampler))
        return [number for rows in loader for number in gather(own, rows).tolist()]

    gathered: list[int] = results_of(run_ranks(evaluate, ranks))[0]
    return gathered
