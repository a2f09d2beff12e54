"""The `rescale` check: stop all ranks at one batch, and finish the epoch on another number of them.

It saves and loads as the trainers' patches do, through `_loaders/`.
"""

import pickle
import random
import re
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from shimkit._loaders.position import Entry, Layout, Place, Stamp, new_entry
from shimkit._loaders.protocols import batch_size_of
from shimkit._loaders.resharing import reshare
from shimkit._loaders.splits import split_of
from shimkit._loaders.torchdata_state import PATCH_ID, is_stateful
from shimkit._loaders.tracker import track
from shimkit._verify.deadline import NoRowInTime
from shimkit._verify.oracles import Difference
from shimkit._verify.reader import IDLE_WARNINGS, Batch, rows_of
from shimkit._verify.readings import Readings
from shimkit._verify.report import Finding, count
from shimkit._verify.resume_check import with_place

_REMEDY = "Let the stream depend on the rank only through split_dataset_by_node or a sampler."


class CannotRescaleError(Exception):
    """No resume on other ranks could be tried. The message says why."""


def other_ranks(readings: Readings, ranks: int, seed: int) -> Finding:
    shortest = min(len(each.batches) for each in readings.by_rank)
    what = f"a resume on {count(ranks, 'rank')}"
    if shortest < 2 or any(each.has_stalled for each in readings.by_rank):
        raise CannotRescaleError(f"{what} needs two batches on each rank to stop between.")
    stop = random.Random(seed).randint(shortest // 8 + 1, max(shortest // 2, shortest // 8 + 1))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", IDLE_WARNINGS)
            entry, trained = _save(readings, stop, what)
            rests = [_rest(readings, entry, rank, ranks, what) for rank in range(ranks)]
    except CannotRescaleError:
        raise
    except NoRowInTime:
        return Finding(False, f"{what} gave no row for {readings.timeout} s.")
    except Exception as error:  # noqa: BLE001 - a resume that raises has failed
        return Finding(False, f"{what} raises {with_place(error)}.")
    return _judge(readings, trained, rests, f"{what}, after batch {stop:,},")


def _open(readings: Readings, rank: int, ranks: int, what: str) -> tuple[Any, Place]:
    if not (find_spec("torch") and find_spec("torchdata")):
        raise CannotRescaleError(f"{what} needs torch and torchdata, from the `resume` extra.")
    loader = readings.pipeline.open_loader(rank, ranks)
    if not is_stateful(loader):
        raise CannotRescaleError(
            f"{what} is tried only on a torch or datasets dataset, or a bare StatefulDataLoader, "
            f"and with {PATCH_ID} on."
        )
    split = split_of(loader.dataset, rank, ranks)
    layout = Layout(ranks, loader.num_workers, batch_size_of(loader), split=split)
    return loader, Place(rank, rank, layout)


def _save(readings: Readings, stop: int, what: str) -> tuple[Entry, list[bytes]]:
    positions, trained = [], []
    for rank in range(readings.pipeline.ranks):
        loader, place = _open(readings, rank, readings.pipeline.ranks, what)
        trained += rows_of(readings.take(iter(loader), stop, f"stopping rank {rank}"))
        positions.append(track(loader).position(loader, place, loader.state_dict()))
    entry = new_entry(Stamp(attempt="verify", save=stop), place.layout, positions)
    return pickle.loads(pickle.dumps(entry)), trained


def _rest(readings: Readings, entry: Entry, rank: int, ranks: int, what: str) -> list[Batch]:
    loader, place = _open(readings, rank, ranks, what)
    try:
        source = reshare(loader, place, pickle.loads(pickle.dumps(entry)), PATCH_ID)
    except ValueError as error:
        if not (reason := re.search(r"shared out anew: (.*?)\. Resume", str(error))):
            raise
        raise CannotRescaleError(f"{what} is refused in mid-epoch: {reason[1]}.") from None
    if source is None:
        raise CannotRescaleError(f"{what} starts a new pass: the data is not the same as before.")
    track(loader).resume(source)
    batches: Iterator[Batch] = iter(loader)
    budget = sum(len(each.batches) for each in readings.by_rank)
    is_whole = all(each.is_whole for each in readings.by_rank)
    return readings.take(batches, budget if is_whole else budget // ranks, f"new rank {rank}")


def _judge(
    readings: Readings, trained: list[bytes], rests: list[list[Batch]], what: str
) -> Finding:
    delivered = [row for batches in rests for row in rows_of(batches)]
    expected = [row for reading in readings.by_rank for row in reading.rows]
    difference = Difference(expected, trained + delivered)
    lost, repeated = difference.lost.total(), difference.repeated.total()
    is_whole = all(each.is_whole for each in readings.by_rank)
    if not is_whole:  # A row from near the end of the budget may only be late.
        early = (row for each in readings.by_rank for row in each.rows[: len(each.rows) // 2])
        lost = Difference(early, trained + delivered).lost.total()
        # Beyond the rows that were read before, an endless stream may rightly repeat itself.
        sooner = (row for each in rests for row in rows_of(each[: len(each) // 4]))
        repeated = Difference(expected, [*trained, *sooner]).repeated.total()
    unknown = difference.unknown.total() * is_whole
    # Trainers fill the ranks' last batches with rows that they have had.
    size = max(len(batch.rows) for batch in readings.by_rank[0].batches)
    sizes = [len(each.batches) for each in readings.by_rank]
    gaps = sum(max(sizes) - each for each in sizes) + readings.pipeline.ranks * _workers(readings)
    padding = size * (len(rests) + gaps) * (len(rests) > 1) * is_whole
    drops = size * len(rests) * readings.pipeline.drops_last
    harms = {
        "loses {}": lost * (lost > drops),
        "repeats {}": repeated * (repeated > padding),
        "brings in {} that the epoch did not have": unknown * (unknown > drops * len(sizes)),
    }
    if found := [harm.format(count(n, "row")) for harm, n in harms.items() if n]:
        return Finding(False, f"{what} {', and '.join(found)}.", _REMEDY)
    if not is_whole:
        return Finding(None, f"{what} loses and repeats nothing within the row budget.")
    extra = f", and {count(repeated, 'row')} again to fill the last batches" if repeated else ""
    extra += f", but for {lost:,} that drop_last drops" if lost else ""
    left = count(len(expected) - len(trained), "row")
    return Finding(True, f"{what} delivers the remaining {left}{extra}.")


def _workers(readings: Readings) -> int:
    """Each may end with a short batch."""
    return len({batch.worker for batch in readings.by_rank[0].batches})
