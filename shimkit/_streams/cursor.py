"""A mark is what a patch has to remember about one node, beyond upstream's state.

In a running pipeline it sits in the node's own state dict. So when a node further up takes a
snapshot of its input, or goes back to one, the mark goes along.
"""

import copy
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from shimkit._streams.pipeline import State, nodes_sharing_state, relink

PREFIX = "shimkit/"


class Mark(dict[str, Any]):
    """Never changed once made, so upstream's frequent deep copies can share it."""

    def __deepcopy__(self, memo: object) -> "Mark":
        return self


def is_mark_key(key: object) -> bool:
    return isinstance(key, str) and key.startswith(PREFIX)


class Cursor:
    """The live form of a mark. Any copy of the state holds a `Mark` in its place."""

    def __init__(self, patch_id: str, node: Any) -> None:
        self.node = node
        # Nodes that share a dict are told apart by how far they stand above its owner.
        self._height = len(nodes_sharing_state(node)) - 1
        self._key = f"{PREFIX}{patch_id}/{self._height}"
        self.loaded: Mark | None = copy.deepcopy(node._state_dict.get(self._key))

    def mark(self) -> Mark | None:
        raise NotImplementedError

    def __deepcopy__(self, memo: object) -> Mark | None:
        return self.mark()

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.mark(),)

    def publish(self) -> None:
        """Take over from the loaded mark. Until then, a save repeats the position loaded."""
        self.node._state_dict[self._key] = self

    def input_state(self) -> State:
        state = self.node.ex_iterable._state_dict
        above = self._marks_from_here_up()
        return copy.deepcopy({key: value for key, value in state.items() if key not in above})

    def rewind_input(self, state: State) -> None:
        source, above = self.node.ex_iterable, self._marks_from_here_up()
        linked = source._state_dict
        source._init_state_dict()
        source.load_state_dict(copy.deepcopy(state))
        for key in [key for key in linked if is_mark_key(key) and key not in above]:
            del linked[key]
        relink(source, linked)

    def _marks_from_here_up(self) -> set[str]:
        state = self.node._state_dict
        if state is not self.node.ex_iterable._state_dict:
            return set()
        marks = filter(is_mark_key, state)
        return {key for key in marks if int(key.rpartition("/")[2]) >= self._height}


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
