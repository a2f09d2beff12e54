"""Evaluations whose sizes seldom suit the ranks, and ways to run them on real ones."""

import random
import warnings

import torch.distributed as dist

from shimkit._rigs.ranks import results_of, run_ranks
from support.patches import switched


def sizes(seed, count):
    """Return pairs of a number of rows and a batch size, with the smallest ones first."""
    rng = random.Random(seed)
    drawn = [(rng.randint(1, 20), rng.randint(1, 5)) for _ in range(count)]
    return [(1, 3), (2, 1), (12, 2), *drawn]


def on_ranks(function, count=2):
    def quietly(rank):
        warnings.simplefilter("ignore")
        result = function(rank)
        dist.barrier()  # A stray collective would pair with this one.
        return result

    return results_of(run_ranks(quietly, count, deadline=180))


def same_with_and_without(function, count=2):
    with switched(off=["all"]):
        unpatched = on_ranks(function, count)
    patched = on_ranks(function, count)
    assert repr(patched) == repr(unpatched), f"{patched} with shimkit, {unpatched} without"
    return unpatched
