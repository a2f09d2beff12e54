"""The `resume` check: stop each rank at seeded batches, and compare with the uninterrupted rows."""

import itertools
import random
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from shimkit._core.errors import describe
from shimkit._verify.deadline import NoRowInTime
from shimkit._verify.delivery_checks import held
from shimkit._verify.errors import without_our_frames
from shimkit._verify.oracles import Difference, read_with_resumes
from shimkit._verify.reader import Batch, Reader, rows_of
from shimkit._verify.readings import Reading, Readings
from shimkit._verify.report import Finding, count

_REMEDY = "Put all that the position depends on into state_dict(), buffers and seeds included."


class _Scenario(NamedTuple):
    rank: int
    epoch: int
    uninterrupted: Reading
    stops: list[int]  # After so many batches of the epoch.
    next_epoch: Reading | None = None  # What has to follow, without another resume.


def resume(readings: Readings, seed: int) -> Finding:
    if not readings.pipeline.open(0).has_state:
        return Finding(
            False,
            "the stream has no state_dict() and load_state_dict(), so it cannot be resumed.",
            "Give it both, or return it inside torchdata's StatefulDataLoader.",
        )
    resumes, epochs = 0, set()
    for scenario in _scenarios(readings, random.Random(seed)):
        try:
            fault = _try(readings, scenario)
        except NoRowInTime:
            fault = f"a resume gave no row for {readings.timeout} s"
        except Exception as error:  # noqa: BLE001 - a resume that raises has failed
            return Finding(False, f"a resume raises {with_place(error)} ({_where(scenario)}).")
        if fault:
            return Finding(False, f"{fault} ({_where(scenario)}).", _REMEDY)
        resumes += len(scenario.stops)
        epochs.add(scenario.epoch)
    if not resumes:
        return Finding(None, "no rank has two batches to stop between.")
    how = ", entered with set_epoch()" * readings.pipeline.open(0).has_epochs
    where = f"in two epochs{how}." if len(epochs) > 1 else "in the only epoch that the stream has."
    return held(readings.by_rank, f"{count(resumes, 'resume')} are exact", where)


def _scenarios(readings: Readings, rng: random.Random) -> Iterator[_Scenario]:
    """One early stop comes first: it gives the plainest numbers for what a resume costs."""
    long_enough = [
        (rank, reading)
        for rank, reading in enumerate(readings.by_rank)
        if len(reading.batches) > 1 and not reading.has_stalled
    ]
    for rank, reading in long_enough:
        length = len(reading.batches)
        yield _Scenario(rank, 0, reading, [rng.randint(length // 8 + 1, length // 4 + 1)])
    for rank, reading in long_enough:
        reader, later = readings.pipeline.open(rank), Reading([], is_whole=True)
        if reader.has_epochs or reading.is_whole:
            _enter_epoch(readings, reader, 1, is_resumed=False)
            later = readings.read_rank(rank, "a later epoch of", reader)
        has_later = len(later.batches) > 1 and not later.has_stalled
        follows = later if has_later and reading.is_whole else None
        yield _Scenario(rank, 0, reading, _stops(len(reading.batches), rng), follows)
        if has_later:
            yield _Scenario(rank, 1, later, _stops(len(later.batches), rng))


def _stops(length: int, rng: random.Random) -> list[int]:
    """Two stops anywhere, and one straight after the first."""
    first, second = sorted(rng.randrange(1, length) for _ in range(2))
    return sorted({first, min(first + 1, length - 1), second})


def _enter_epoch(readings: Readings, reader: Reader, epoch: int, *, is_resumed: bool) -> None:
    """Without `set_epoch`, a later epoch is a later pass, and a loaded state says which."""
    if epoch and reader.has_epochs:
        reader.set_epoch(epoch)
    elif epoch and not is_resumed:
        readings.take(reader.batches(), None, "an earlier epoch")


def _try(readings: Readings, scenario: _Scenario) -> str:
    """Run a chain of resumes, and say what went wrong, if anything."""
    rank, length = scenario.rank, len(scenario.uninterrupted.batches)
    counts = [after - before for before, after in itertools.pairwise([0, *scenario.stops, length])]
    if scenario.uninterrupted.is_whole:
        counts[-1] = length + 1  # Room for a stream that starts over.
    newest: list[Reader] = []

    def read(batches: int | None, state: bytes | None) -> tuple[list[Batch], bytes]:
        newest[:] = [reader := readings.pipeline.open(rank)]
        _enter_epoch(readings, reader, scenario.epoch, is_resumed=state is not None)
        if state is not None:
            reader.load(state)
        running = reader.batches()  # Held until the save, as a training loop holds its iterator.
        return readings.take(running, batches, f"resuming rank {rank}"), reader.save()

    fault = _fault_in(scenario, read_with_resumes(read, counts))
    if fault or scenario.next_epoch is None:
        return fault
    _enter_epoch(readings, newest[0], 1, is_resumed=True)
    got, expected = (
        readings.read_rank(rank, "the next epoch of", newest[0]).rows,
        scenario.next_epoch.rows,
    )
    if len(got) != len(expected):
        return f"the epoch after a resumed one has {len(got):,} of {count(len(expected), 'row')}"
    return (
        "" if got == expected else "the epoch after a resumed one has other rows, or another order"
    )


def _fault_in(scenario: _Scenario, pieces: list[list[Batch]]) -> str:
    expected = scenario.uninterrupted.rows
    first, *resumed = map(rows_of, pieces)
    got = [*first, *itertools.chain(*resumed)]
    if got == expected:
        return ""
    is_whole = scenario.uninterrupted.is_whole
    difference = Difference(expected, got)
    # Near the end of the budget, a row that has not come yet may only be late.
    lost = Difference(expected if is_whole else expected[: len(expected) // 2], got).lost.total()
    repeated = difference.repeated.total()
    if repeated and any(rows and rows[: len(first)] == first[: len(rows)] for rows in resumed):
        return f"a resume starts over, and repeats {count(repeated, 'row')}"
    unknown = difference.unknown.total() if is_whole else 0
    harms = {
        "loses about {}": lost,
        "repeats about {}": repeated,
        "brings in about {} that the rank would not have had": unknown,
    }
    each = [harm.format(count(_about(n / len(resumed)), "row")) for harm, n in harms.items() if n]
    if each:
        return f"each resume {', and '.join(each)}"
    moved = sum(one != other for one, other in zip(expected, got, strict=False))
    return f"a resume changes the order of {moved:,} of {count(len(expected), 'row')}"


def with_place(error: Exception) -> str:
    message = describe(error).strip().rpartition("\n")[2]  # A worker's holds its whole traceback.
    frames = traceback.extract_tb(without_our_frames(error.__traceback__))
    return message + "".join(f" at {each.filename}:{each.lineno}" for each in frames[-1:])


def _about(number: float) -> int:
    return max(round(float(f"{number:.2g}")), 1)


def _where(scenario: _Scenario) -> str:
    stops = ", ".join(f"{stop:,}" for stop in scenario.stops)
    noun = "batch" if len(scenario.stops) == 1 else "batches"
    return f"rank {scenario.rank}, epoch {scenario.epoch}, stopped after {noun} {stops}"
