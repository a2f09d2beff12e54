"""Speaks for a rank that is stuck in a collective, and so cannot post its own note.

No valid job waits for this thread. All that it looks at is the rank's ledger.
"""

import itertools
import threading

from shimkit._shards import verdict
from shimkit._shards.collectives import is_inside_join
from shimkit._shards.message import logged_if_strict
from shimkit._shards.notes import Note
from shimkit._shards.peers import Peers

_TICK = 0.1  # Seconds.
_HEARTBEAT_TICKS = 10
# A rank that stands still for so many reads its peers' notes, and again after twice as many.
_TICKS_IN_STEP, _TICKS_AFTER_PASS = 20, 2


def watch(peers: Peers, stopped: threading.Event) -> None:
    ledger, still_for = peers.ledger, 0
    previous: object = None
    for tick in itertools.count(1):
        if stopped.wait(_TICK) or not peers.groups.are_alive():
            return
        note = ledger.note()
        seen = (note.progress, note.spans, note.waiting_at)
        still_for, previous = (still_for + 1 if seen == previous else 0), seen
        # A hand-written loop has no end, and outside its passes the store's host may have exited.
        is_busy = note.run or note.progress.open_passes or note.waiting_at
        if still_for == 1 or (is_busy and tick % _HEARTBEAT_TICKS == 0):
            ledger.heartbeat += 1
            peers.post()
        looks, rest = divmod(still_for, _TICKS_AFTER_PASS if ledger.unchecked else _TICKS_IN_STEP)
        if looks.bit_count() == 1 and not (rest or note.waiting_at or ledger.is_paused):
            _warn_if_stuck(peers, note)


def _warn_if_stuck(peers: Peers, mine: Note) -> None:
    """Name a hang that no rank could check ahead, as in a collective issued from C++."""
    phase, *_, start, end = mine.spans[-1]
    is_training = phase in verdict.TRAINING or mine.progress.open_passes or peers.ledger.unchecked
    if is_training and start != end and not (mine.has_warned or mine.verdict or is_inside_join()):
        for peer in peers.read():
            pair = (mine.progress, peer.progress)
            if verdict.is_left_mid_pass(*pair) or verdict.is_left_mid_pass(*pair[::-1]):
                with logged_if_strict():
                    peers.warn(peer, "and if the job now hangs, this is why.")
