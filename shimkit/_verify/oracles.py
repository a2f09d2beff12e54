"""The two properties of a sound stream. `verify` and shimkit's own tests both judge by these.

Resuming: stop, save, rebuild, load and go on, and you get the items of the uninterrupted stream.
Delivery: all ranks and workers together deliver each row once.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

_Item = TypeVar("_Item")
_Row = TypeVar("_Row", bound=Hashable)

# Builds the stream afresh, loads a state unless it is None, and reads up to so many items (all, for
# None). Returns them, and the state after them.
Read = Callable[[int | None, Any], tuple[list[_Item], Any]]


def read_with_resumes(read: Read[_Item], counts: Iterable[int | None]) -> list[list[_Item]]:
    """Return what each of a chain of jobs reads, when each resumes from the one before."""
    pieces, state = [], None
    for count in counts:
        items, state = read(count, state)
        pieces.append(items)
    return pieces


class Difference(Generic[_Row]):
    """How the rows delivered differ from those expected, order aside."""

    def __init__(self, expected: Iterable[_Row], delivered: Iterable[_Row]) -> None:
        wanted, got = Counter(expected), Counter(delivered)
        surplus = got - wanted
        self.lost = wanted - got
        self.repeated = Counter({row: count for row, count in surplus.items() if row in wanted})
        self.unknown = surplus - self.repeated

    def __bool__(self) -> bool:
        return bool(self.lost or self.repeated or self.unknown)

    def __repr__(self) -> str:
        parts = (f"{name} {list(rows.elements())}" for name, rows in vars(self).items() if rows)
        return ", ".join(parts) or "no difference"
