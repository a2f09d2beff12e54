"""A cursor follows one running node, and makes its mark whenever the state is saved.

Each mark holds an earlier state of the node's input, and says how far to go on from there. To
resume, the cursor rewinds the input to that state, and the node reads up to where it was.
"""

import contextlib
import copy
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypedDict, TypeVar, cast

from shimkit._streams import marks
from shimkit._streams.marks import Mark, State
from shimkit._streams.pipeline import (
    CONCATENATION,
    SCALARS,
    nodes_sharing_state,
    relink,
    view_nodes,
)
from shimkit._streams.replay_bounds import (
    Bounds,
    PositionMissedError,
    has_arrived,
    is_being_replayed,
)

_M = TypeVar("_M", bound=Mark)


class ReplayMark(TypedDict, total=False):
    # Whether the input's state beside the mark is where the replay must end. Not so in a save from
    # a signal handler that came in the middle of a read, nor known in those of shimkit 0.1.0.
    settled: bool


class Cursor(Generic[_M]):
    """Subclasses define `mark`. `loaded` is the mark that the pass resumes from, if any."""

    def __init__(self, patch_id: str, node: Any) -> None:
        self.node = node
        self.source = node.ex_iterable
        # Nodes that share a dict are told apart by how far they stand above its owner.
        self._height = len(nodes_sharing_state(node)) - 1
        self._key = f"{marks.PREFIX}{patch_id}/{self._height}"
        self._last_input_state: State | None = None
        self.loaded = cast("_M | None", marks.read_marks(node._state_dict).get(self._key))

    def mark(self) -> _M | None:
        """Return the position now, or None where upstream's state is right as it is.

        A signal handler may save at any moment, also from inside upstream's code.
        """
        raise NotImplementedError

    def publish(self) -> None:
        """Take over from the loaded mark. Until then, a save repeats the position loaded."""
        state = self.node._state_dict
        marks.attach_marks(state, marks.attached_marks(state) | {self._key: self.mark})

    def input_state(self) -> State:
        """Return a snapshot of the input, with the marks of the nodes below this one."""
        state = self.source._state_dict
        if state is self.node._state_dict:
            below = {k: v for k, v in marks.attached_marks(state).items() if self._is_below(k)}
            state = marks.without_marks(state) | below
        self._last_input_state = snapshot = _snapshot(state, self._last_input_state)
        return cast(State, snapshot)

    def rewind_input(self, snapshot: State) -> None:
        source = self.source
        linked = source._state_dict
        ours = marks.attached_marks(linked) if linked is self.node._state_dict else {}
        source._init_state_dict()
        source.load_state_dict(copy.deepcopy(snapshot))
        kept = {key: mark for key, mark in ours.items() if not self._is_below(key)}
        kept |= marks.attached_marks(source._state_dict)
        marks.attach_marks(source._state_dict, kept)
        relink(source, linked)
        marks.attach_marks(linked, kept)

    @contextlib.contextmanager
    def replaying(
        self, start: State, position: State, prepare: Callable[[Any], None] | None = None
    ) -> Iterator[None]:
        """Rewind the input to `start`, for a block that reads it up to `position` from `source`.

        If it does not arrive there, this puts it back at `position` and raises PositionMissedError.
        `prepare` is given the rewound input, while its functions are still the user's own.
        """
        loaded = dict(self.loaded or {})
        is_settled, state = loaded.pop("settled", False), self.node._state_dict
        marks.attach_marks(state, marks.attached_marks(state) | {self._key: loaded})
        if not is_being_replayed(self.node):
            self.source = view_nodes(self.node.ex_iterable)
        self.rewind_input(start)
        if prepare:
            prepare(self.source)
        bounds = Bounds(self.source, position if is_settled else None)
        try:
            yield
            now = self.source._state_dict
            if is_settled and not has_arrived(self.source, now, position, start=start):
                raise PositionMissedError
            bounds.lift()
        except PositionMissedError:
            if not is_being_replayed(self.node):
                self.source = self.node.ex_iterable
                self.rewind_input(position)
            raise

    def _is_below(self, key: str) -> bool:
        return int(key.rpartition("/")[2]) < self._height


def _snapshot(state: Any, earlier: Any) -> Any:
    """Copy a live state, sharing with an `earlier` snapshot the shards that have not moved.

    Without that, a concatenation of 10,000 shards is read 11 times slower.
    """
    if isinstance(state, list):
        is_comparable = isinstance(earlier, list) and len(earlier) == len(state)
        return list(map(_snapshot, state, earlier if is_comparable else itertools.repeat(None)))
    if not isinstance(state, dict):
        return copy.deepcopy(state)
    if marks.is_bare_source(state):  # Most dicts are, and this is four times as fast.
        return state.copy()
    state, found = marks.without_marks(state), marks.read_marks(state)
    copied = dict(state)
    for key, value in state.items():
        if type(value) in SCALARS:
            continue
        before = earlier.get(key) if isinstance(earlier, dict) else None
        if before and key == "ex_iterables" and state.get("type") == CONCATENATION:
            # The inputs before both positions are finished, and those after both are unread.
            first, last = sorted((earlier["ex_iterable_idx"], state["ex_iterable_idx"]))
            moved = slice(first, last + 1)
            copied[key] = list(before)
            copied[key][moved] = _snapshot(value[moved], before[moved])
        else:
            copied[key] = _snapshot(value, before)
    return copied | found


class ItemCounter:
    """Counts the items that pass, without a Python call for each."""

    def __init__(self, start: int = 0) -> None:
        self._start = start
        self._ticks = itertools.repeat(True, sys.maxsize)

    def over(self, items: Iterable[Any]) -> Iterator[Any]:
        return itertools.compress(items, self._ticks)

    @property
    def count(self) -> int:
        return self._start + sys.maxsize - operator.length_hint(self._ticks)
