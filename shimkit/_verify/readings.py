"""The uninterrupted readings that the checks judge, each made once and within the row budget."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from shimkit._verify.pipeline import Batch, Pipeline, Reader, rows_of
from shimkit._verify.progress import Progress


class Reading(NamedTuple):
    batches: list[Batch]
    is_whole: bool  # False if the budget ended it.

    @property
    def rows(self) -> list[bytes]:
        return rows_of(self.batches)


class Readings:
    def __init__(self, pipeline: Pipeline, max_rows: int, progress: Progress) -> None:
        self.pipeline = pipeline
        self.max_rows = max_rows
        self._progress = progress

    @functools.cached_property
    def unsplit(self) -> Reading:
        return self._read(self.pipeline.open_whole(), self.max_rows, "the unsplit stream")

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
        for batch in self._shown(reader.batches(), budget, task):
            if rows >= budget:
                return Reading(batches, is_whole=False)
            batches.append(batch)
            rows += max(len(batch.rows), 1)
        return Reading(batches, is_whole=True)

    def _shown(self, batches: Iterator[Batch], budget: int, task: str) -> Iterator[Batch]:
        rows = 0
        for batch in batches:
            rows += len(batch.rows)
            self._progress.show(task, rows, budget)
            yield batch
