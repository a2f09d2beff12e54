"""Notes about upstream's objects. As attributes, they would change pickles and fingerprints."""

import functools
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

_Note = TypeVar("_Note")


class SideTable(Generic[_Note]):
    """One note for each object, made on first use and dropped with the object.

    It goes by identity, so a subclass need not be hashable, and a copy starts with a new note. A
    note that refers to its object keeps it alive.
    """

    def __init__(self, new_note: Callable[[], _Note]) -> None:
        self._new_note = new_note
        self._notes: dict[int, tuple[_Note, weakref.ref[object]]] = {}

    def __getitem__(self, owner: object) -> _Note:
        key = id(owner)
        if key not in self._notes:
            forget = functools.partial(self._notes.pop, key)
            self._notes[key] = self._new_note(), weakref.ref(owner, forget)
        return self._notes[key][0]

    def get(self, owner: object) -> _Note | None:
        """Return the note, if one has been made."""
        return self._notes.get(id(owner), (None,))[0]
