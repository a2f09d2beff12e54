"""Interleaved runs and their ratio, so that a busy machine slows both sides alike."""

import gc
import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence

Cost = Callable[[], float]


class Median(float):
    """`margin` is half the width of its 95% confidence interval."""

    margin: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Median":
        ordered, median = sorted(values), cls(statistics.median(values))
        # How many values lie below the true median is binomial, whatever their distribution.
        beyond = max(math.floor(len(values) / 2 - 0.98 * math.sqrt(len(values))) - 1, 0)
        median.margin = (ordered[-1 - beyond] - ordered[beyond]) / 2
        return median


def ratio(ours: Cost, theirs: Cost, rounds: int) -> float:
    """Return the median of `ours() / theirs()` over rounds that alternate which goes first."""
    ours(), theirs()  # Warm the caches.
    ratios = []
    for index in range(rounds):
        order = (ours, theirs) if index % 2 else (theirs, ours)
        cost = {side: side() for side in order}
        ratios.append(cost[ours] / cost[theirs])
    return Median.of(ratios)


def cpu_time(work: Callable[[], object]) -> float:
    # Or a full collection, which takes as long as the work, can keep falling on the same side.
    gc.collect(1)
    gc.freeze()
    start = time.process_time()
    work()
    return time.process_time() - start


def process_cost(command: Sequence[str], field: str = "cpu") -> Cost:
    """Measure a fresh process without shimkit's variables: its `cpu` time or peak `memory`."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SHIMKIT_")}

    def cost() -> float:
        process = subprocess.Popen(command, env=environment, cwd="/")
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        if status:
            raise RuntimeError(f"{command} failed")
        return usage.ru_maxrss if field == "memory" else usage.ru_utime + usage.ru_stime

    return cost


def switching(pattern: str, cost: Cost) -> tuple[Cost, Cost]:
    """Return `cost` with the patches that `pattern` names on, and with all patches off."""
    import shimkit

    def patched() -> float:
        gc.unfreeze()  # Switching has to search for what is frozen, which is slow.
        shimkit.disable("all")
        shimkit.enable(pattern)
        return cost()

    def unpatched() -> float:
        gc.unfreeze()  # Switching has to search for what is frozen, which is slow.
        shimkit.disable("all")
        return cost()

    return patched, unpatched


def defaults() -> str:
    from shimkit._core.registry import REGISTRY

    return ",".join(patch.id for patch in REGISTRY.all_patches() if not patch.opt_in)


def report(measure: str, value: float, goal: str = "") -> None:
    margin = f"+-{value.margin:.3f}" if isinstance(value, Median) else ""
    print(f"{measure:<64}{value:>8.3f} {margin:<8} {goal}".rstrip(), flush=True)
