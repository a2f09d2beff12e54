"""What a rank tells its peers about itself."""

from enum import Enum
from typing import Any, NamedTuple

from shimkit._shards.collectives import Counts

NO_RUN = -1
ANY_KIND = "*"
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
    open_passes: int = 0
    fetched: int = 0  # The number, in its pass, of the batch that was handed out last.
    length: int = 0  # The batches of the pass that ended last.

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
    step: int  # This and `batches` are the rank's progress as the phase began.
    batches: int
    start: Counts
    end: Counts


class Calls(NamedTuple):
    """The collectives that a hand-written loop called from Python since a pass began or ended."""

    start: Counts
    end: Counts
    kinds: dict[str, int]  # For each kind, how many more calls the rank will announce.


class Note(NamedTuple):
    rank: int
    run: int  # The number of the `train()` or `fit()` that it is in, or `NO_RUN`.
    runs_begun: int
    progress: Progress
    spans: tuple[Span, ...]  # The last one is still open.
    calls: Calls
    # A place is the name of a group, for its next collective, or a point in a trainer's loop.
    visits: dict[str, list[tuple[int, int]]]  # The latest at each place: when, and which one then.
    waiting_at: str
    has_warned: bool
    verdict: str  # Why it raised.
    heartbeat: int  # It stops growing when the rank dies.

    @property
    def counts(self) -> Counts:
        return self.spans[-1].end

    @classmethod
    def from_json(cls, values: list[Any]) -> "Note":
        note = cls(*values)
        progress = Progress(*note.progress)
        return note._replace(
            progress=progress._replace(ends=tuple(PassEnd(*end) for end in progress.ends)),
            spans=tuple(Span(Phase(span[0]), *span[1:]) for span in note.spans),
            calls=Calls(*note.calls),
        )


class Wait(NamedTuple):
    """Where this rank is about to wait for its peers."""

    place: str
    stranded_in: frozenset[Phase]  # A peer's collective from one of these cannot meet it there.
    kind: str = ""  # Of the collective, if the place is a group.
