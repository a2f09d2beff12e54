"""Knows where a `StatefulDataLoader` was a few batches ago, for trainers that read ahead."""

import pickle
from typing import Any, NamedTuple

from shimkit._streams.loader_state import Position

# A state can take milliseconds to copy. A resume re-reads the batches since the last copy instead.
INTERVAL = 32


class Snapshot(NamedTuple):
    """A pickled state, as datasets may hand out lists that they go on changing."""

    pickled_state: bytes
    batches_since: int

    def position(self) -> Position:
        return Position(state=pickle.loads(self.pickled_state), skip=self.batches_since)


class Snapshots:
    """Call `take` before each batch is fetched."""

    def __init__(self) -> None:
        self._pickled_state: bytes | None = None
        self._taken_at = 0
        self._next_count = -1
        self._is_new_pass = False

    def take(self, batches: Any) -> Snapshot | None:
        """Say where a loader's iterator is now, unless its dataset cannot."""
        count = batches._num_yielded
        # A state from before a pass's first row can still describe the pass before.
        was_new, self._is_new_pass = self._is_new_pass, count != self._next_count
        self._next_count = count + 1
        if was_new or self._is_new_pass or count - self._taken_at >= INTERVAL:
            self._taken_at = count
            try:
                self._pickled_state = pickle.dumps(batches.state_dict())
            except Exception:  # noqa: BLE001 - a job that never saves need not have a state
                self._pickled_state = None
        if self._pickled_state is None:
            return None
        return Snapshot(self._pickled_state, count - self._taken_at)
