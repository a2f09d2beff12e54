"""What a rank tells its peers about itself, and the store that carries it.

Each rank has one key in the process group's store, and each note replaces the one before.
"""

import json
import os
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any, NamedTuple

from shimkit._shards.collectives import Counts

_RECENT_ENDS = 4


class Phase(str, Enum):
    """The part of its loop that a rank is in."""

    BETWEEN_EPOCHS = "between epochs"  # In a hand-written loop: anywhere but a backward pass.
    FETCH = "fetch"
    STEP = "step"
    BACKWARD = "backward"  # Only in a hand-written loop, where it is all that is known of a step.
    EVALUATION = "evaluation"
    EVALUATION_STEP = "evaluation step"


class PassEnd(NamedTuple):
    number: int
    step: int
    batches: int


class Progress(NamedTuple):
    """How far a rank has come in this run. With even shards, all ranks count alike."""

    step: int = 0  # Optimizer steps; in a hand-written loop, backward passes with a collective.
    batches: int = 0  # Training batches begun.
    evaluated: int = 0  # Batches begun in the latest evaluation.
    passes: int = 0  # Training passes ended.
    ends: tuple[PassEnd, ...] = ()  # Of the latest few.
    # The pass that ended last. Of several empty ones in a row, the first is described.
    epoch: int = 0
    ran_out: bool = False  # As opposed to being stopped, as by `max_steps`.
    was_empty: bool = False
    # Only in a hand-written loop, where a pass may be over any loader:
    loader_passes: int = 0
    is_in_pass: bool = False
    has_new_batch: bool = False  # No backward pass has run since it was handed out.

    def after_pass(self, step: int) -> "Progress":
        # A short last step is announced ahead, though an old Trainer never counts it.
        last_step = max(step, self.ends[-1].step) if self.ends else step
        ends = (*self.ends, PassEnd(self.passes, last_step, self.batches))[-_RECENT_ENDS:]
        return self._replace(step=step, passes=self.passes + 1, ends=ends)

    def after_backward(self) -> "Progress":
        return self._replace(step=self.step + 1, batches=self.batches + 1)


class Span(NamedTuple):
    """The collectives that a rank issued in one phase: those after `start`, up to `end`."""

    phase: Phase
    start: Counts
    end: Counts


class Wait(NamedTuple):
    """A place at which a rank waits for its peers: a collective, or else a named `place`."""

    group: str = ""
    operation: str = ""
    place: str = ""
    is_over: bool = True


class Note(NamedTuple):
    rank: int
    run: int  # The number of the `train()` or `fit()` that it is in, or `NO_RUN`.
    runs_begun: int
    progress: Progress
    spans: tuple[Span, ...]  # The last one is still open.
    wait: Wait = Wait()
    has_warned: bool = False
    verdict: str = ""  # Why it raised.
    heartbeat: int = 0  # It stops growing when the rank dies.

    @property
    def counts(self) -> Counts:
        return self.spans[-1].end


NO_RUN = -1


class Board:
    """Writes this rank's note and reads its peers'. It never waits for one, and never raises."""

    def __init__(self, store: Callable[[], Any]) -> None:
        self._store = store
        self._has_key: set[int] = set()
        self._is_gone = False  # The store's host may finish first, and each try logs a stack trace.
        self._node = os.environ.get("GROUP_RANK")
        self._restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")

    def post(self, note: Note) -> None:
        if not self._is_gone:
            try:
                self._store().set(_key(note.rank), json.dumps([self._node, self._restarts, note]))
            except RuntimeError:
                self._is_gone = True

    def read(self, ranks: Iterable[int]) -> dict[int, Note]:
        """Return the notes of those of `ranks` that have one."""
        ranks = list(ranks)
        if self._is_gone or not ranks:
            return {}
        try:
            store = self._store()
            known = [_key(rank) for rank in ranks if rank in self._has_key]
            texts = store.multi_get(known) if known and hasattr(store, "multi_get") else []
            # Unlike `get`, `compare_set` does not block on a missing key.
            rest = [rank for rank in ranks if not (texts and rank in self._has_key)]
            texts += [store.compare_set(_key(rank), "", "null") for rank in rest]
        except RuntimeError:
            self._is_gone = True
            return {}
        self._has_key.update(ranks)
        return {note.rank: note for note in map(self._parse, texts) if note}

    def _parse(self, text: bytes) -> Note | None:
        if (fields := json.loads(text)) is None:
            return None
        node, restarts, values = fields
        # The store outlives a `torchrun` restart. Each node counts restarts by itself, so another
        # node's old note is only replaced, which happens ahead of the run's first collective.
        if node == self._node and restarts != self._restarts:
            return None
        rank, run, runs_begun, progress, spans, wait, *rest = values
        progress = Progress(*progress)
        return Note(
            rank,
            run,
            runs_begun,
            progress._replace(ends=tuple(PassEnd(*end) for end in progress.ends)),
            tuple(Span(Phase(phase), start, end) for phase, start, end in spans),
            Wait(*wait),
            *rest,
        )


def _key(rank: int) -> str:
    return f"shimkit/notes/{rank}"
