"""The uninterrupted readings that the checks judge, each made once and within the row budget."""

import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shimkit._verify.deadline import NoRowInTime, deadline
from shimkit._verify.errors import CannotVerifyError
from shimkit._verify.inner_steps import Tap
from shimkit._verify.pipeline import Pipeline
from shimkit._verify.progress import Progress
from shimkit._verify.reader import Batch, Reader, rows_of


@dataclass(frozen=True)
class Reading:
    batches: list[Batch]
    is_whole: bool  # False if the budget or the timeout ended it.
    has_stalled: bool = False

    @functools.cached_property
    def rows(self) -> list[bytes]:
        return rows_of(self.batches)


def _joined(readings: Sequence[Reading]) -> Reading:
    batches = [batch for reading in readings for batch in reading.batches]
    return Reading(batches, is_whole=all(reading.is_whole for reading in readings))


class Readings:
    def __init__(self, pipeline: Pipeline, max_rows: int, timeout: int, progress: Progress) -> None:
        self.pipeline = pipeline
        self.max_rows = max_rows
        self.timeout = timeout
        self._progress = progress
        self._parts: dict[Tap, Readings] = {}

    def at(self, taps: list[Tap]) -> "Readings":
        """Return the readings of places inside the pipeline, one after another."""
        for tap in taps:
            part = Readings(self.pipeline.at(tap), self.max_rows, self.timeout, self._progress)
            self._parts.setdefault(tap, part)
        first, *others = parts = [self._parts[tap] for tap in taps]
        if not others:
            return first
        joined = copy.copy(first)
        joined.unsplit = _joined([part.unsplit for part in parts])
        joined.by_rank = list(map(_joined, zip(*(part.by_rank for part in parts), strict=True)))
        return joined

    @functools.cached_property
    def unsplit(self) -> Reading:
        reading = self._read(self.pipeline.open_unsplit(), self.max_rows, "the unsplit stream")
        if reading.has_stalled:
            raise CannotVerifyError(
                f"build(0, 1) gave no row for {self.timeout} s, after {len(reading.rows):,} rows. "
                "If it is only slow, raise the timeout."
            )
        return reading

    @functools.cached_property
    def by_rank(self) -> list[Reading]:
        return [self.read_rank(rank, "reading") for rank in range(self.pipeline.ranks)]

    @property
    def rank_budget(self) -> int:
        """Where the stream is known to be small, any one rank may turn out to have all of it."""
        return self.max_rows if self.unsplit.is_whole else -(-self.max_rows // self.pipeline.ranks)

    def read_rank(self, rank: int, task: str, reader: Reader | None = None) -> Reading:
        budget = self.rank_budget
        return self._read(reader or self.pipeline.open(rank), budget, f"{task} rank {rank}")

    def take(self, batches: Iterator[Batch], count: int | None, task: str) -> list[Batch]:
        return list(itertools.islice(self._shown(batches, self.rank_budget, task), count))

    def _read(self, reader: Reader, budget: int, task: str) -> Reading:
        batches: list[Batch] = []
        rows = 0
        try:
            for batch in self._shown(reader.batches(), budget, task):
                if rows >= budget:
                    return Reading(batches, is_whole=False)
                batches.append(batch)
                rows += max(len(batch.rows), 1)
        except NoRowInTime:
            return Reading(batches, is_whole=False, has_stalled=True)
        return Reading(batches, is_whole=True)

    def _shown(self, batches: Iterator[Batch], budget: int, task: str) -> Iterator[Batch]:
        rows = 0
        while True:
            with deadline(self.timeout):
                batch = next(batches, None)
            if batch is None:
                return
            rows += len(batch.rows)
            self._progress.show(task, rows, budget)
            yield batch
