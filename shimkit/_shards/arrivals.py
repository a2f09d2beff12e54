"""Which peers a waiting rank still waits for.

Time only ever ends a wait: the rank then goes on into its collective, as it would have upstream.
"""

from shimkit._shards import verdict
from shimkit._shards.notes import Note

# In seconds.
LONGEST_WAIT = 120.0  # Beyond this, a hang is left to the job's own timeout, and gets a warning.
_SILENT_FOR = 5.0  # The peer may have died, which only the collective itself can find out.
_IN_COLLECTIVE_FOR = 1.0  # Gloo also counts `send` and `recv`, so the counts may never match.


class Arrivals:
    """`patience` is the time that a peer is given to begin this run."""

    def __init__(self, mine: Note, awaited: set[int], patience: float) -> None:
        self.awaited = awaited
        self.arrived: list[Note] = []
        self._mine, self._patience = mine, patience
        self._since: dict[tuple[int, str], tuple[object, float]] = {}

    def update(self, notes: dict[int, Note], waited: float) -> None:
        for rank in list(self.awaited):
            note = notes.get(rank)
            if note is None or note.run != self._mine.run:
                is_late = note is None or note.runs_begun < self._mine.run
                if not (is_late and waited < self._patience):
                    self.awaited.remove(rank)  # It is not in this run, and so has no say.
            elif self._has_arrived(note, waited):
                self.awaited.remove(rank)
                self.arrived.append(note)
            elif self._unchanged_for((rank, "note"), note, waited) > _SILENT_FOR:
                self.awaited.remove(rank)

    def _has_arrived(self, note: Note, waited: float) -> bool:
        if verdict.has_arrived(self._mine, note, peer_leads=note.rank < self._mine.rank):
            return True
        still_for = self._unchanged_for((note.rank, "place"), (note.wait, note.counts), waited)
        return bool(note.wait.operation) and note.wait.is_over and still_for > _IN_COLLECTIVE_FOR

    def _unchanged_for(self, key: tuple[int, str], value: object, waited: float) -> float:
        if key not in self._since or self._since[key][0] != value:
            self._since[key] = (value, waited)
        return waited - self._since[key][1]
