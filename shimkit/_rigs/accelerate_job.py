"""Tiny accelerate loops over a stream of numbered rows, for the reproducers."""

import itertools
import tempfile
from collections.abc import Iterator
from typing import Any

import accelerate
import datasets
import torch
import torchdata.stateful_dataloader  # noqa: F401 - once, and not in each rank

from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._rigs.streams import shimkit_warnings


def rows_after_resume(
    *, saved_at: int, rows: int = 48, ranks: int = 1, dispatch: bool = False, drop_below: int = 0
) -> list[list[int]]:
    """Save after some steps of two rows, load into a new loop, and return each rank's next rows."""

    def build(rank: int) -> tuple[Any, Iterator[Any]]:
        config = accelerate.DataLoaderConfiguration(
            dispatch_batches=dispatch, use_stateful_dataloader=True
        )
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        share = range(rows) if dispatch else range(rank * rows // ranks, (rank + 1) * rows // ranks)
        stream = datasets.Dataset.from_dict({"row": list(share)}).to_iterable_dataset()
        loader = accelerate.data_loader.prepare_data_loader(
            torch.utils.data.DataLoader(stream.filter(lambda r: r["row"] >= drop_below), 2),
            num_processes=ranks if dispatch else 1,  # Else the rank has its share already.
            put_on_device=True,
            dispatch_batches=dispatch,
            use_stateful_dataloader=True,
        )
        accelerator._dataloaders.append(loader)
        return accelerator, itertools.chain.from_iterable(itertools.repeat(loader, 3))

    def job(rank: int) -> list[int]:
        accelerator, batches = build(rank)
        list(itertools.islice(batches, saved_at))
        for turn in reversed(range(ranks)):  # In turns, so that rank 0 wins any race for a file.
            if turn == rank:
                accelerator.save_state(folder)
            torch.distributed.barrier()
        accelerator, batches = build(rank)
        with shimkit_warnings():
            accelerator.load_state(folder)
            return list(next(batches)["row"].tolist())

    with tempfile.TemporaryDirectory() as folder:
        return results_of(run_ranks(job, ranks))


class _EpochStream(torch.utils.data.IterableDataset):  # type: ignore[misc]
    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        return iter([self.epoch] * 4)


def epoch_after_skip(epoch: int) -> int:
    def job(rank: int) -> int:
        accelerator = accelerate.Accelerator(cpu=True)
        loader = accelerator.prepare(torch.utils.data.DataLoader(_EpochStream()))
        loader.set_epoch(epoch)
        return int(next(iter(accelerator.skip_first_batches(loader, 1))))

    return int(results_of(run_ranks(job, 1))[0])


def epoch_after_resume(epoch: int) -> int:
    """Save a stateful loader inside `epoch`. Return the epoch that it then says it finished."""

    def build() -> tuple[Any, Any]:
        config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        stream = datasets.Dataset.from_dict({"row": range(4)}).to_iterable_dataset()
        return accelerator, accelerator.prepare(torch.utils.data.DataLoader(stream))

    def job(rank: int) -> int:
        accelerator, loader = build()
        loader.set_epoch(epoch)
        next(batches := iter(loader))
        accelerator.save_state(folder)
        del batches
        accelerator, loader = build()
        accelerator.load_state(folder)
        list(loader)
        return int(loader.iteration) - 1

    with tempfile.TemporaryDirectory() as folder:
        return int(results_of(run_ranks(job, 1))[0])


def epoch_around_a_skip(*, shuffle: bool = True, then_batch_size: int = 1) -> list[int]:
    """Return the rows of a shuffled epoch that is saved half-way, and resumed by skipping."""

    def build(batch_size: int) -> tuple[Any, Any]:
        accelerator = accelerate.Accelerator(cpu=True)
        return accelerator, accelerator.prepare(
            torch.utils.data.DataLoader(range(40), batch_size, shuffle)
        )

    def job(rank: int) -> list[int]:
        torch.manual_seed(0)
        accelerator, loader = build(1)
        rows = list(itertools.islice(batches := iter(loader), 20))
        accelerator.save_state(folder)
        del batches
        accelerator, loader = build(then_batch_size)
        with shimkit_warnings():
            accelerator.load_state(folder)
        rows += accelerator.skip_first_batches(loader, 20)
        return [int(row) for batch in rows for row in batch]

    with tempfile.TemporaryDirectory() as folder:
        return list(results_of(run_ranks(job, 1))[0])
