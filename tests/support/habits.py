"""Samplers and streams that are odd but valid."""

import random

import torch
from torch.utils.data import IterableDataset


class CountsItself:
    """A batch sampler that shuffles in place, and finds its length by running."""

    def __init__(self):
        self.rows = list(range(24))

    def __iter__(self):
        random.shuffle(self.rows)
        for start in range(0, 24, 2):
            yield self.rows[start : start + 2]

    def __len__(self):
        return sum(1 for _ in self)


class RandomOffsets(IterableDataset):
    """Draws its rows from a global generator, which it may seed as a pass begins."""

    def __init__(self, seed=None, row=int):
        self.seed, self.row = seed, row

    def __iter__(self):
        if self.seed is not None:
            random.seed(self.seed)
        for _ in range(24):
            yield self.row(random.randrange(10**6))


class RandomSampler:
    """The job's own class, with the name of torch's."""

    def __iter__(self):
        return iter(torch.randperm(24, generator=torch.Generator().manual_seed(0)).tolist())

    def __len__(self):
        return 24


class FromRowsConsumed:
    """A batch sampler that the job starts where it had stopped, as in Megatron."""

    def __init__(self, consumed=0, batch_size=2):
        self.consumed, self.batch_size = consumed, batch_size

    def __iter__(self):
        starts = range(self.consumed, 24, self.batch_size)
        return (list(range(start, start + self.batch_size)) for start in starts)

    def __len__(self):
        return 12  # An upper bound.
