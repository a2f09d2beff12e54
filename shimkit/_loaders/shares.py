"""Deals the rest of an epoch's streams out to another number of ranks. It is only arithmetic.

A slot is the place of one row in a rank's batches. A short batch leaves slots empty. In each turn,
the next slot of every old rank goes to a new rank near it. After any number of turns the new ranks'
counts differ by one at most, so a step of the same global batch holds the same slots as before.
"""

import math
from collections.abc import Sequence
from typing import TypedDict

_HORIZON = 1 << 16


class Progress(TypedDict):
    """How far the ranks of one earlier layout got."""

    ranks: int
    slots: int  # The least that any of them consumed.
    further: dict[str, int]  # By the rank, the slots of those that consumed more.


def progress_of(slots: Sequence[int]) -> Progress:
    least = min(slots)
    further = {str(rank): each for rank, each in enumerate(slots) if each > least}
    return Progress(ranks=len(slots), slots=least, further=further)


def _slots_of(progress: Progress, rank: int) -> int:
    return progress["further"].get(str(rank), progress["slots"])


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


class Share:
    """One rank's share, after the layouts in `history`. The ranks of the first are the readers."""

    def __init__(self, history: Sequence[Progress], rank: int, ranks: int) -> None:
        self.history, self.ranks, self.start = list(history), ranks, 0
        if self.history[1:] and self.history[-1]["ranks"] == ranks:  # Go on with the same shares.
            self.start = _slots_of(self.history.pop(), rank)
        later = [*(each["ranks"] for each in self.history[1:]), ranks]
        self._rank, self._changes = rank, list(zip(self.history, later, strict=True))

    def locate(self, slot: int) -> tuple[int, int]:
        """Return the reader that has one of this rank's slots, and its own number for it."""
        rank = self._rank
        for progress, new in reversed(self._changes):
            old = progress["ranks"]
            dealt = _divide_up(rank * old, new) + slot
            turn = dealt * new // old - rank
            rank = dealt - _divide_up(turn * old, new)
            slot = _slots_of(progress, rank) + turn
        return rank, slot

    def length(self, reader_length: int) -> int:
        """Return the slots of the longest share, if each reader has `reader_length` in all."""
        slots = reader_length
        for progress, new in self._changes:
            slots = _divide_up(max(slots - progress["slots"], 0) * progress["ranks"], new)
        return slots

    def needed_from(self, slot: int) -> dict[int, int]:
        """Say, by the reader, before which of its slots this rank needs none from `slot` on."""
        needed = {self._rank: slot}
        for progress, new in reversed(self._changes):
            old, later, needed = progress["ranks"], needed, {}
            for rank, first in later.items():
                for source in range(rank * old // new, _divide_up((rank + 1) * old, new)):
                    at = _slots_of(progress, source) + first * new // old
                    needed[source] = min(at, needed.get(source, at))
        return needed

    def readers(self) -> set[int]:
        """Return the readers that this rank takes rows from. Two changes can pass some by."""
        near, found = self.needed_from(self.start), set[int]()
        period = math.prod(each["ranks"] for each in self.history)
        for slot in range(self.start, self.start + min(period, _HORIZON)):
            found.add(self.locate(slot)[0])
            if len(found) == len(near):
                break
        return found
