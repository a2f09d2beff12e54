"""What the datasets patches cost on the installed release. `--shards`, `--shuffles`: one part."""

import collections
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import datasets
from datasets.iterable_dataset import ArrowExamplesIterable
from packaging.version import Version

import shimkit
from measure import Cost, Median, cpu_time, defaults, process_cost, ratio, report, switching

BUFFER, SHARD = 1000, 1000
ROWS_IN_A_SMALL_SHARD, SLICE = 10, 2500
LINEAR = {"map": ((4, 6, 0), (4, 8, 4)), "filter": ((4, 8, 3), (5, 0, 0))}


def generate(shards: list[int]) -> Iterator[dict[str, Any]]:
    for shard in shards:
        for row in range(shard * SHARD, (shard + 1) * SHARD):
            yield {"i": row, "text": f"row {row} " * 20}


def generated(rows: int) -> Any:
    shards = list(range(rows // SHARD))
    return datasets.IterableDataset.from_generator(generate, gen_kwargs={"shards": shards})


def drain(rows: Any) -> None:
    collections.deque(rows, maxlen=0)


@functools.cache
def table(rows: int) -> Any:
    return datasets.Dataset.from_list(list(generate(list(range(rows // SHARD)))))


SOURCES: dict[str, Callable[[int], Any]] = {
    "generator": generated,
    "Arrow": lambda rows: table(rows).to_iterable_dataset(),
}
STEPS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "plain": (lambda stream: stream, ">= 0.98"),
    "batched map": (lambda stream: stream.map(dict, batched=True), ">= 0.98"),
    "map": (lambda stream: stream.map(dict), ""),
    "filter": (lambda stream: stream.filter(bool), ""),
} | {
    f"shuffle of {size:,}": (lambda stream, n=size: stream.shuffle(seed=0, buffer_size=n), ">= 0.9")
    for size in (1, 30, BUFFER, 30 * BUFFER)
}


def speed(source: str, step: str) -> None:
    add_step, goal = STEPS[step]

    def cost(rows: int) -> float:
        stream = add_step(SOURCES[source](rows))
        return cpu_time(lambda: drain(stream))

    # Pipelines differ a hundredfold in speed: give each run about a fifth of a second.
    rows = SHARD * min(max(round(0.2 * 3 / cost(3 * SHARD)), 3), 100)
    costs = switching(defaults(), lambda: cost(rows))
    report(f"Rows per second: {source}, {step}", ratio(costs[1], costs[0], rounds=31), goal)


def many_shards(step: str, shards: int) -> None:
    """Small shards that cost nothing to open, so that any work for each weighs the most."""
    tables = [table(SHARD).data.table.slice(0, ROWS_IN_A_SMALL_SHARD)] * 20
    source = ArrowExamplesIterable(lambda tables: enumerate(tables), {"tables": tables})
    part = datasets.IterableDataset(source, info=table(SHARD).info)
    # Sharding, as for a rank or a worker, gives each shard a step and a state of its own.
    mixed = [datasets.concatenate_datasets([part] * (shards // 20)).shard(1, 0) for _ in range(2)]
    patched, unpatched = map(STEPS[step][0], mixed)

    def next_rows(rows: Iterator[Any]) -> Cost:
        return lambda: cpu_time(lambda: drain(itertools.islice(rows, SLICE)))

    def speed_of_a_whole_pass() -> float:
        """The two passes take turns, as the machine's speed drifts within one."""
        ours = switching(defaults(), next_rows(itertools.chain.from_iterable([patched])))[0]
        theirs = switching(defaults(), next_rows(itertools.chain.from_iterable([unpatched])))[1]
        turns = [(ours(), theirs()) for _ in range(shards * ROWS_IN_A_SMALL_SHARD // SLICE + 1)]
        return sum(cost for _, cost in turns) / sum(cost for cost, _ in turns)

    speeds = [speed_of_a_whole_pass() for _ in range(15 if shards <= 1000 else 5)]
    report(f"Rows per second: {shards:,} shards, {step}", Median.of(speeds), ">= 0.95")


def all_shard_counts() -> None:
    release = Version(datasets.__version__).release
    # On the other releases upstream itself copies every shard's state for each row: hours in all.
    steps = [step for step, (first, last) in LINEAR.items() if first <= release <= last]
    for shards, step in itertools.product((1000, 10_000), steps):
        many_shards(step, shards)


def main() -> None:
    print(f"datasets {datasets.__version__}")
    python = [sys.executable, "-c"]
    imports = [process_cost([*python, f"import {first}datasets"]) for first in ("shimkit, ", "")]
    report("import datasets", ratio(imports[0], imports[1], 15), "<= 1.05")

    for source, step in itertools.product(SOURCES, STEPS):
        speed(source, step)
    all_shard_counts()

    peaks = [process_cost([sys.executable, __file__, each], "memory") for each in (defaults(), "")]
    report("Peak memory: exact shuffle", ratio(peaks[0], peaks[1], 3), "<= 1.1")


def shuffle_once(patches: str) -> None:
    shimkit.enable(patches) if patches else shimkit.disable("all")
    drain(generated(200_000).shuffle(seed=0, buffer_size=4 * BUFFER))


if __name__ == "__main__":
    if sys.argv[1:] == ["--shards"]:
        all_shard_counts()
    elif sys.argv[1:] == ["--shuffles"]:
        for source, step in itertools.product(
            SOURCES, (each for each in STEPS if "shuffle" in each)
        ):
            speed(source, step)
    elif sys.argv[1:]:
        shuffle_once(sys.argv[1])
    else:
        main()
