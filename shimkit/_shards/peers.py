"""Posts a rank's note, reads its peers', and warns or raises on what they show."""

import time
from collections.abc import Iterable

from shimkit._core.errors import EmptyShardError
from shimkit._shards import message, verdict
from shimkit._shards.board import Board
from shimkit._shards.collectives import Groups
from shimkit._shards.ledger import Ledger
from shimkit._shards.notes import Note, Phase, Wait

# Seconds. Time only ever ends a wait: the rank then goes on as it would have without the guard.
_LONGEST_WAIT = 120.0
_SILENT_FOR = 5.0  # The peer may have died, which only the collective itself can find out.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.2
_PAUSE_SHARE = 0.05  # Of the time waited so far, which is thus all that polling can add.

_RANKS_LISTED = 16  # In a message. Reading all notes on all ranks would take N² reads.


class Peers:
    def __init__(self, ledger: Ledger, groups: Groups, board: Board) -> None:
        self.ledger, self.groups, self.board = ledger, groups, board

    def post(self) -> None:
        if self.groups.are_alive():
            self.board.post(lambda: None if self.ledger.is_paused else self.ledger.note())

    def read(self, ranks: Iterable[int] | None = None) -> list[Note]:
        if not self.groups.are_alive():
            return []
        notes = self.board.read(self._contacts() if ranks is None else ranks)
        return [note for note in notes.values() if note.run == self.ledger.run]

    def wait(self, wait: Wait, patience: float = 0) -> list[Note]:
        """Return the peers' notes once they have arrived. Raise if one never will.

        A peer that has not begun this run is given `patience` seconds to do so.
        """
        ledger = self.ledger
        members = self.groups.members().get(wait.place if wait.kind else self.groups.world)
        if not members or (wait.kind and wait.place not in self.groups.counts()):
            return []
        ledger.waiting_at = wait.place
        ledger.visit(wait.place, is_group=bool(wait.kind))
        mine = ledger.note()
        if wait.kind:
            ledger.announce(wait.place)
            if not ledger.run:
                ledger.count_call(wait.place, wait.kind)
        self.post()
        try:
            return self._poll(mine, wait, self._contacts_in(members), patience)
        finally:
            ledger.waiting_at = ""
            self.post()

    def warn_of_drift(self, peers: Iterable[Note]) -> None:
        mine = self.ledger.progress
        for peer in peers:
            # In a hand-written loop, the peer may have exited before there was anything to see.
            peer_is_short = not self.ledger.run and verdict.has_drifted(peer.progress, mine)
            if peer_is_short or verdict.has_drifted(mine, peer.progress):
                outcome = (
                    "so the ranks are in different epochs. That is valid while they take the same "
                    "number of steps and never meet between epochs; otherwise the job hangs."
                )
                self.warn(peer, outcome)

    def warn(self, peer: Note, outcome: str) -> None:
        """Say once for the whole job that this rank's shard and `peer`'s differ."""
        if not (self.ledger.has_warned or peer.has_warned or peer.verdict):
            text = self.ledger.reporter.uneven(
                self.ledger.note(), peer, self._neighbours(), outcome
            )
            message.warn(text, key="uneven shards")
            self.ledger.has_warned = True
            self.post()
        self.ledger.has_warned = True

    def _poll(self, mine: Note, wait: Wait, awaited: set[int], patience: float) -> list[Note]:
        others = self._contacts() - awaited  # They share a group, and so can be stranded.
        timeout, start = self.groups.timeout(), time.monotonic()
        limit = min(_LONGEST_WAIT, timeout.total_seconds()) if timeout else _LONGEST_WAIT
        arrived: list[Note] = []
        last_beats: dict[int, tuple[int, float]] = {}
        while True:
            notes, waited = self.board.read(awaited | others), time.monotonic() - start
            in_run = {rank: note for rank, note in notes.items() if note.run == mine.run}
            for peer in in_run.values():
                self._raise_if_stranded(mine, peer, wait, in_run.values())
            for rank in tuple(awaited):
                if rank not in in_run:
                    is_late = rank not in notes or notes[rank].runs_begun < mine.run
                    if not is_late or rank in last_beats or waited >= patience:
                        awaited.remove(rank)  # It is not in this run, and so has no say.
                elif verdict.has_arrived(mine, peer := in_run[rank], wait):
                    awaited.remove(rank)
                    arrived.append(peer)
                elif rank not in last_beats or last_beats[rank][0] != peer.heartbeat:
                    last_beats[rank] = (peer.heartbeat, waited)
                elif waited - last_beats[rank][1] > _SILENT_FOR:
                    awaited.remove(rank)
            if not awaited or waited > limit:
                return arrived
            time.sleep(min(_FIRST_PAUSE + _PAUSE_SHARE * waited, _LONGEST_PAUSE))

    def _raise_if_stranded(self, mine: Note, peer: Note, wait: Wait, seen: Iterable[Note]) -> None:
        span, ours, theirs = verdict.stranded_in(mine, peer, wait), mine.progress, peer.progress
        has_more_to_evaluate = theirs.evaluated > ours.evaluated and theirs.batches == ours.batches
        if span and span.phase is Phase.EVALUATION_STEP and has_more_to_evaluate:
            text = self.ledger.reporter.uneven_evaluation(mine, peer, self.ledger.evaluation_epoch)
        elif span or verdict.is_in_other_call(mine, peer, wait):
            others = [*seen, *self._neighbours()]
            text = self.ledger.reporter.uneven(mine, peer, others, "so the job cannot finish.")
        else:
            text = peer.verdict
        if text:
            self.ledger.verdict = text
            raise EmptyShardError(text)

    def _contacts(self) -> set[int]:
        groups = self.groups.members().values()
        return {peer for members in groups for peer in self._contacts_in(members)}

    def _contacts_in(self, members: list[int]) -> set[int]:
        """A group's first rank reads all of its notes, and the others read only that one's."""
        return set(members[1:] if self.groups.rank == members[0] else members[:1])

    def _neighbours(self) -> list[Note]:
        first = self.groups.rank - self.groups.rank % _RANKS_LISTED
        return self.read(range(first, min(first + _RANKS_LISTED, self.groups.world_size)))
