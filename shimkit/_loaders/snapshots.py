"""Knows where a stateful loader was a few batches ago, for trainers that read ahead."""

import pickle

from shimkit._loaders.protocols import StatefulBatches
from shimkit._streams.pipeline import State

# A state can take milliseconds to copy. A resume reads the batches since the last copy again.
_INTERVAL = 32
_BYTES_PER_BATCH = 4096


def interval_for(size: int) -> int:
    """Return the batches between copies of a state of `size` bytes. It is a power of two."""
    return max(_INTERVAL, 1 << (size // _BYTES_PER_BATCH).bit_length())


def _pickled_state(batches: StatefulBatches) -> bytes | None:
    try:
        return pickle.dumps(batches.state_dict())
    except Exception:  # noqa: BLE001 - a job that never saves need not have a state
        return None


def state_of(batches: StatefulBatches) -> State | None:
    """Return a copy of an iterator's present state, unless its dataset cannot give one."""
    pickled = _pickled_state(batches)
    return pickle.loads(pickled) if pickled else None


class Snapshots:
    """The states of one pass, for its last `reach` batches. Call `take` before each fetch."""

    def __init__(self, reach: int) -> None:
        self._reach = reach
        # By the count of batches. Pickled, as a dataset may go on changing the lists in a state.
        self._states: dict[int, bytes | None] = {}
        self._due = 0

    def take(self, batches: StatefulBatches) -> None:
        count = batches._num_yielded
        if count < self._due:
            return
        pickled = _pickled_state(batches)
        # A state from before a pass's first row can still describe the pass before.
        self._due = count + (interval_for(len(pickled or b"")) if self._states else 1)
        oldest = max((each for each in self._states if each <= count - self._reach), default=0)
        self._states = {at: state for at, state in self._states.items() if at >= oldest}
        self._states[count] = pickled

    def before(self, count: int) -> tuple[State, int] | None:
        """Return a state from no later than `count` batches, and the batches since."""
        at = max((each for each in self._states if each <= count), default=count)
        pickled = self._states.get(at)
        return (pickle.loads(pickled), count - at) if pickled else None
