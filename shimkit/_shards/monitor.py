"""One rank's side of a guarded run: it keeps the rank's note, and acts on its peers' notes.

A step only updates memory. The note is posted when a pass ends, and by a background thread once a
second and when the rank stands still, as a stranded rank does. A rank whose pass has ended reads
its peers' notes where it would next wait for them anyway, until they arrive or prove that they
never will.
"""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shimkit._core.errors import EmptyShardError, ShimkitWarning
from shimkit._shards import collectives, message, verdict
from shimkit._shards.arrivals import LONGEST_WAIT, Arrivals
from shimkit._shards.collectives import Counts, Groups
from shimkit._shards.message import Reporter
from shimkit._shards.notes import NO_RUN, Board, Note, Phase, Progress, Span, Wait

# Seconds. They decide when notes are posted and read, and never whether a rank raises.
_TICK = 0.1
_FIRST_POLL, _SLOWEST_POLL = 0.0002, 0.2
_STILL_TICKS = 20  # A rank that stands still for so many reads its peers' notes, and may warn.
_HEARTBEAT_TICKS = 10
_LATE_PEER = 10.0  # What an evaluation without a batch gives a peer to begin its own.

_RECENT_SPANS = 8  # Under NCCL, a rank can be a few steps past the collective that it is stuck in.
_RANKS_LISTED = 16  # In a message. Reading all notes on all ranks would take N² reads.
_ALL_PHASES = frozenset(Phase)

_open_runs: list["Monitor"] = []  # Innermost last, as with `lr_find` inside a fit.
_run_numbers = itertools.count(1)
_latest_run = 0


class _State(NamedTuple):
    """Replaced as a whole, so that the background thread never sees half of a change."""

    progress: Progress
    phase: Phase
    start: Counts
    spans: tuple[Span, ...] = ()


class Monitor:
    """Without peers (`groups` is None), it only keeps count."""

    def __init__(self, reporter: Reporter, groups: Groups | None, run: int = 0) -> None:
        self.reporter, self.groups, self._run = reporter, groups, run
        self._state = _State(Progress(), Phase.BETWEEN_EPOCHS, groups.counts() if groups else {})
        self._board = Board(groups.store) if groups else None
        self._wait, self._verdict, self._has_warned = Wait(), "", False
        self._interceptor = collectives.Interceptor(self._before_collective)
        self._unchecked: set[str] = set()  # Groups whose next collective is to be checked.
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._post_when_still, name="shimkit", daemon=True)
        self.owner = threading.get_ident()
        self.evaluation_epoch = self._evaluations = 0
        self.is_paused = False
        # A hand-written loop has no end, and outside its passes the store's host may have exited.
        self.has_heartbeat, self._heartbeat = run > 0, 0

    @property
    def progress(self) -> Progress:
        return self._state.progress

    @property
    def phase(self) -> Phase:
        return self._state.phase

    @property
    def has_raised(self) -> bool:
        """If so, its note has to stay, or the ranks that read it would never hear why."""
        return bool(self._verdict)

    def open(self) -> None:
        if self.groups:
            collectives.track_joins()
            self.post()
            self._thread.start()

    def close(self) -> None:
        self.stop_checking()
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(5)

    def enter(self, phase: Phase, progress: Progress | None = None) -> bool:
        """Begin a phase. Return whether the one before it issued a collective."""
        before = self._state
        counts = self.groups.counts() if self.groups else before.start
        spans, progress = before.spans, progress or before.progress
        if communicated := counts != before.start:
            spans = (*spans[-_RECENT_SPANS:], Span(before.phase, before.start, counts))
            if before.phase is Phase.BACKWARD and not collectives.is_inside_join():
                progress = progress.after_backward()
        if phase is Phase.BACKWARD:
            progress = progress._replace(has_new_batch=False)
        self._state = _State(progress, phase, counts, spans)
        if self._unchecked and phase in (Phase.STEP, Phase.BACKWARD):
            self.stop_checking()
        return communicated

    def update(self, **changes: Any) -> None:
        self._state = self._state._replace(progress=self.progress._replace(**changes))

    def end_pass(self, epoch: int, step: int | None, *, ran_out: bool, was_empty: bool) -> None:
        """Tell the peers that a pass is over. `step` is None if it was not for training."""
        if collectives.is_inside_join():
            return
        progress = self.progress if step is None else self.progress.after_pass(step)
        if not (was_empty and progress.was_empty):
            progress = progress._replace(epoch=epoch)
        progress = progress._replace(ran_out=ran_out, was_empty=was_empty)
        self._state = self._state._replace(progress=progress)
        self.post()

    def warn_of_drift(self, *, of_peers_too: bool = False) -> list[Note]:
        """Warn if the ranks are in different epochs. Return the notes that were read."""
        notes = [] if self._has_warned else list(self._read(self._contacts()).values())
        self._warn_of_drift(notes, of_peers_too=of_peers_too)
        return notes

    def check_next_collective(self) -> None:
        """Have this rank's next blocking collective in each group go through `check_before`."""
        if self.groups and self.groups.are_alive() and not collectives.is_inside_join():
            self._unchecked = set(self.groups.members())
            self._interceptor.install()

    def stop_checking(self) -> None:
        self._unchecked = set()
        self._interceptor.remove()

    @property
    def is_checking(self) -> bool:
        return bool(self._unchecked)

    def check_before(self, operation: str, group: str = "") -> None:
        """Wait for the peers to reach this rank's next collective. Raise if one never will."""
        if not self.groups:
            return
        group = group or self.groups.world
        self._unchecked.discard(group)
        if group == self.groups.world or not self._unchecked:
            self.stop_checking()
        self._wait_for_peers(Wait(group, operation), _ALL_PHASES - {self.phase})

    def meet(self, place: str, stranded_in: Iterable[Phase], *, patience: float = 0) -> None:
        """Wait for the peers to reach `place`, or another collective. Raise if one is stranded.

        A peer that has not begun this run is given `patience` seconds to do so.
        """
        self._wait_for_peers(Wait(place=place), frozenset(stranded_in), patience)

    def end_evaluation(self, *, communicated: bool, can_tell: bool = True) -> None:
        """Raise if a peer has more batches to evaluate, and needs this rank for them."""
        self._evaluations += 1
        place = f"end of evaluation {self._evaluations}"
        if can_tell and (communicated or not self.progress.evaluated):
            self.meet(place, [Phase.EVALUATION_STEP], patience=0 if communicated else _LATE_PEER)
        else:  # It would not have waited for a peer.
            self._wait = Wait(place=place)
            self.post()

    def post(self) -> None:
        if self._board:
            with self._lock:
                self._board.post(self._note(self._state, with_wait=True))

    def leave(self) -> None:
        if not self.has_raised:
            self._run = NO_RUN
            self.post()

    def look_before_exit(self, patience: float) -> None:
        """Warn of a peer that is in a pass, and in a collective that this rank will never join."""
        mine, end = self._note(self._state), time.monotonic() + patience
        while behind := [
            peer
            for peer in self._read(self._contacts()).values()
            if peer.progress.loader_passes < mine.progress.loader_passes
        ]:
            if time.monotonic() > end:
                for peer in behind:
                    if peer.progress.is_in_pass and verdict.is_ahead(mine, peer):
                        self.warn_quietly(peer, "and waits for a rank that is exiting.")
                return
            time.sleep(_TICK / 2)

    def warn_quietly(self, peer: Note, outcome: str) -> None:
        """Warn where an exception would be lost: in strict mode, log the message."""
        try:
            self._warn(peer, outcome)
        except ShimkitWarning as error:
            logging.getLogger("shimkit").error("%s", error)

    def _before_collective(self, group: Any, operation: str) -> None:
        if self.groups and (name := self.groups.name_of(group)) in self._unchecked:
            self.check_before(operation, name)

    def _wait_for_peers(self, wait: Wait, phases: frozenset[Phase], patience: float = 0) -> None:
        if not (self.groups and self.groups.are_alive()) or collectives.is_inside_join():
            return
        if not (members := self.groups.members().get(wait.group or self.groups.world)):
            return
        leads = self.groups.rank == members[0]
        self._wait = wait._replace(is_over=False)
        mine = self._note(self._state)
        if wait.group and wait.group not in mine.counts:
            self._wait = Wait()
            return
        self.post()
        try:
            arrived = self._poll(mine, set(members[1:] if leads else members[:1]), phases, patience)
        finally:
            self._wait = wait
            self.post()
            self._wait = Wait(place=wait.place)
        self._warn_of_drift(arrived)
        for peer in arrived:
            # A hand-written loop may agree on when to stop, but then both make the same call.
            is_elsewhere = peer.wait.operation != wait.operation and verdict.is_ahead(mine, peer)
            if is_elsewhere and peer.progress.is_in_pass > mine.progress.is_in_pass:
                self._warn(peer, f"and may be in another collective than this {wait.operation}.")

    def _poll(
        self, mine: Note, awaited: set[int], phases: frozenset[Phase], patience: float
    ) -> list[Note]:
        """Return the notes of the `awaited` ranks as they arrive."""
        assert self.groups
        assert self._board
        others = self._contacts() - awaited  # They share a group, and so can be stranded.
        arrivals = Arrivals(mine, awaited, patience)
        start, pause = time.monotonic(), _FIRST_POLL
        while True:
            notes = self._board.read(sorted(arrivals.awaited | others))
            for peer in notes.values():
                if peer.run == self._run:
                    self._raise_if_stranded(mine, peer, phases, notes)
            arrivals.update(notes, waited := time.monotonic() - start)
            if not arrivals.awaited or waited > min(LONGEST_WAIT, self.groups.timeout()):
                return arrivals.arrived
            time.sleep(pause)
            pause = min(1.5 * pause, _SLOWEST_POLL)

    def _raise_if_stranded(
        self, mine: Note, peer: Note, phases: frozenset[Phase], notes: dict[int, Note]
    ) -> None:
        span = verdict.stranded_in(mine, peer, phases)
        has_more_to_evaluate = peer.progress.evaluated > mine.progress.evaluated
        is_same_step = peer.progress.batches == mine.progress.batches
        if span and span.phase is Phase.EVALUATION_STEP and has_more_to_evaluate and is_same_step:
            self._verdict = self.reporter.uneven_evaluation(mine, peer, self.evaluation_epoch)
        elif span or verdict.misses_barrier(mine, peer):
            others = (notes | self._read(self._neighbours())).values()
            self._verdict = self.reporter.uneven(mine, peer, others, "so the job cannot finish.")
        else:
            self._verdict = peer.verdict
        if self._verdict:
            raise EmptyShardError(self._verdict)

    def _warn_of_drift(self, peers: list[Note], *, of_peers_too: bool = False) -> None:
        mine = self.progress
        for peer in peers:
            if verdict.has_drifted(mine, peer.progress) or (
                of_peers_too and verdict.has_drifted(peer.progress, mine)
            ):
                outcome = (
                    "so the ranks are in different epochs. That is valid while they take the same "
                    "number of steps and never meet between epochs; otherwise the job hangs."
                )
                self._warn(peer, outcome)

    def _warn(self, peer: Note, outcome: str) -> None:
        if not (self._has_warned or peer.has_warned or peer.verdict):
            others = self._read(self._neighbours()).values()
            text = self.reporter.uneven(self._note(self._state), peer, others, outcome)
            message.warn(text, key="uneven shards")
            self._has_warned = True
            self.post()
        self._has_warned = True

    def _contacts(self) -> set[int]:
        """A group's first rank reads all of its notes, and the others read only that one's."""
        if not (self.groups and self.groups.are_alive()):
            return set()
        rank = self.groups.rank
        return {
            peer
            for members in self.groups.members().values()
            for peer in (members[1:] if rank == members[0] else members[:1])
        }

    def _neighbours(self) -> range:
        rank, world_size = self.reporter.place
        first = rank - rank % _RANKS_LISTED
        return range(first, min(first + _RANKS_LISTED, world_size))

    def _read(self, ranks: Iterable[int]) -> dict[int, Note]:
        notes = self._board.read(sorted(ranks)) if self._board else {}
        return {rank: note for rank, note in notes.items() if note.run == self._run}

    def _note(self, state: _State, *, with_wait: bool = False) -> Note:
        """`with_wait` counts the collective that this rank is about to issue."""
        assert self.groups
        counts, progress, wait = self.groups.counts(), state.progress, self._wait
        if state.phase is Phase.BACKWARD and counts != state.start:
            progress = progress.after_backward()
        if with_wait and wait.group in counts:
            counts[wait.group] += 1
        spans = (*state.spans, Span(state.phase, state.start, counts))
        note = Note(self.groups.rank, self._run, _latest_run, progress, spans, wait)
        return note._replace(
            has_warned=self._has_warned, verdict=self._verdict, heartbeat=self._heartbeat
        )

    def _post_when_still(self) -> None:
        assert self.groups
        assert self._board
        previous: object = None
        still_ticks = 0
        for tick in itertools.count(1):
            if self._closed.wait(_TICK) or not self.groups.are_alive():
                return
            beats = tick % _HEARTBEAT_TICKS == 0
            self._heartbeat += beats
            with self._lock:
                state = self._state
                note, operation = self._note(state), collectives.operation_of(self.owner)
                seen = (state, note.counts, operation)
                still_ticks, previous = (still_ticks + 1 if seen == previous else 0), seen
                if self.is_paused or self._wait.group or not self._wait.is_over:
                    still_ticks, previous = 0, None
                    if beats and not self.is_paused:
                        self._board.post(self._note(state, with_wait=True))
                elif self._state is not state:  # The counts may be those of the next phase.
                    previous = None
                elif still_ticks == 1 or (beats and self.has_heartbeat):
                    self._board.post(note._replace(wait=note.wait._replace(operation=operation)))
            # After 2, 4, 8... seconds.
            if still_ticks % _STILL_TICKS == 0 and (still_ticks // _STILL_TICKS).bit_count() == 1:
                self._warn_if_stuck(note)

    def _warn_if_stuck(self, mine: Note) -> None:
        """Name a hang in a collective that no rank could check, such as one issued from C++."""
        phase, start, end = mine.spans[-1]
        is_in_pass = phase in verdict.TRAINING or mine.progress.is_in_pass
        if is_in_pass and start != end and not (self._has_warned or collectives.is_inside_join()):
            for peer in self._read(self._contacts()).values():
                pair = (mine.progress, peer.progress)
                if verdict.is_left_mid_pass(*pair) or verdict.is_left_mid_pass(*pair[::-1]):
                    self.warn_quietly(peer, "and if the job now hangs, this is why.")


def innermost() -> Monitor | None:
    return _open_runs[-1] if _open_runs else None


@contextlib.contextmanager
def monitored_run(reporter: Reporter) -> Iterator[Monitor]:
    """Monitor one call of a trainer. The guards of bare loaders keep quiet meanwhile."""
    global _latest_run
    groups = Groups.find()
    if groups and groups.world_size != reporter.place[1]:
        groups = None  # A trainer on one rank alone.
    if groups:
        _latest_run = next(_run_numbers)
    monitor = Monitor(reporter, groups, _latest_run)
    outer = [each for each in (*_open_runs, *loop_monitors) if groups and not each.is_paused]
    for each in outer:
        each.stop_checking()
        each.is_paused = True
    _open_runs.append(monitor)
    try:
        monitor.open()
        yield monitor
    finally:
        _open_runs.remove(monitor)
        monitor.close()
        monitor.leave()
        for each in outer:
            each.is_paused = False
            if not monitor.has_raised:
                each.post()


# The monitor of the hand-written loops, which has no end. At most one.
loop_monitors: list[Monitor] = []
