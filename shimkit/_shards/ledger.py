"""A rank's own record of a run, from which its note is made. It only ever touches memory."""

from typing import Any, ClassVar, NamedTuple

from shimkit._shards.collectives import Counts, Groups, is_inside_join
from shimkit._shards.message import Reporter
from shimkit._shards.notes import ANY_KIND, Calls, Note, Phase, Progress, Span

_RECENT_SPANS = 8  # Under NCCL, a rank can be a few steps past the collective that it is stuck in.
# How many calls of each kind a hand-written loop announces: few in a pass, where they recur in each
# step. A peer that is about to make a later one does not wait to hear of it.
_ANNOUNCED_IN_PASS, _ANNOUNCED_BETWEEN_PASSES = 2, 10
_MOST_KINDS = 32


class _State(NamedTuple):
    """Replaced as a whole, so that the watchdog's thread never sees half of a change."""

    progress: Progress
    current: Span  # Its end is not filled in.
    spans: tuple[Span, ...] = ()


class Ledger:
    """`run` is the number of a trainer's run, or 0 for the hand-written loops."""

    runs_begun = 0  # Of trainers, in this process.
    speakers: ClassVar[list["Ledger"]] = []  # A rank has one note, which is the last one's.

    def __init__(self, reporter: Reporter, groups: Groups | None, run: int) -> None:
        self.reporter, self.groups, self.run = reporter, groups, run
        counts = groups.counts() if groups else {}
        self._state = _State(Progress(), Span(Phase.BETWEEN_EPOCHS, 0, 0, counts, counts))
        self._calls = Calls({}, {}, {})
        self._announced: Counts = {}  # They include a collective that is about to be issued.
        self._visits: dict[str, list[tuple[int, int]]] = {}
        self.waiting_at = self.verdict = ""
        self.has_warned = False
        self.unchecked: set[str] = set()  # Groups whose next collective is to be checked.
        self.heartbeat = self.evaluation_epoch = 0

    @property
    def progress(self) -> Progress:
        return self._state.progress

    @property
    def phase(self) -> Phase:
        return self._state.current.phase

    @property
    def is_paused(self) -> bool:
        return self.speakers[-1:] != [self]

    def enter(self, phase: Phase, progress: Progress | None = None) -> bool:
        """Begin a phase. Return whether the one before it issued a collective."""
        before, ended, spans = self._state
        counts, progress = self.groups.counts() if self.groups else {}, progress or before
        if communicated := counts != ended.start:
            spans = (*spans[-_RECENT_SPANS:], Span(*ended[:-1], counts))
            if ended.phase is Phase.BACKWARD and not is_inside_join():
                progress = progress.after_backward()
        current = Span(phase, progress.step, progress.batches, counts, counts)
        self._state = _State(progress, current, spans)
        return communicated

    def update(self, progress: Progress | None = None, **changes: Any) -> None:
        self._state = _State((progress or self.progress)._replace(**changes), *self._state[1:])

    def visit(self, place: str, *, is_group: bool) -> None:
        """Count a visit to a group within its step, and within its batch: ranks that drift may
        agree on only one of the two. Other places are counted over the whole run."""
        moments = (self.progress.step, self.progress.batches) if is_group else (0,)
        before = self._visits.get(place, [(0, 0)] * len(moments))
        self._visits[place] = [
            (now, visits + 1 if now == then else 1)
            for now, (then, visits) in zip(moments, before, strict=True)
        ]

    def announce(self, group: str) -> None:
        """Count the collective that this rank is about to issue as if it had been."""
        if self.groups and group in (counts := self.groups.counts()):
            self._announced[group] = counts[group] + 1

    def count_call(self, group: str, kind: str) -> bool:
        """Record a hand-written loop's collective. Return whether the peers have to hear of it."""
        _, end, kinds = self._calls
        if kind not in kinds and len(kinds) >= _MOST_KINDS:
            kind = ANY_KIND
        most = _ANNOUNCED_IN_PASS if self.progress.open_passes else _ANNOUNCED_BETWEEN_PASSES
        left = kinds.get(kind, most)
        kinds[kind] = max(left - 1, 0)
        end[group] = end.get(group, 0) + 1
        return left > 0

    def forget_calls(self) -> None:
        self._calls = Calls(dict(self._calls.end), dict(self._calls.end), {})

    def note(self) -> Note:
        assert self.groups
        state = None
        while state is not self._state:  # Or the counts may be those of the next phase.
            state, counts = self._state, self.groups.counts()
        progress = state.progress
        if state.current.phase is Phase.BACKWARD and counts != state.current.start:
            progress = progress.after_backward()
        for group, count in tuple(self._announced.items()):
            counts[group] = max(count, counts.get(group, 0))
        start, end, kinds = self._calls
        return Note(
            self.groups.rank,
            self.run,
            Ledger.runs_begun,
            progress,
            (*state.spans, state.current._replace(end=counts)),
            Calls(start, dict(end), dict(kinds)),
            dict(self._visits),
            self.waiting_at,
            self.has_warned,
            self.verdict,
            self.heartbeat,
        )
