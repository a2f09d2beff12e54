"""Brings every rank's position to rank 0, for trainers whose checkpoint only that rank writes.

It goes through the process group's store, and not a collective: a rank that saves alone, as after
an exception, must still get to write its checkpoint.
"""

import itertools
import pickle
import sys
import time
from typing import Any

from shimkit._streams.loader_state import Position, notify

_WAIT_SECONDS = 60
_WAIT_SECONDS_AFTER_ERROR = 5
_CHUNK_BYTES = 4 << 20  # A TCPStore refuses values over 8 MB.

_exchanges = itertools.count()


def gather_positions(own: Position, rank: int, world_size: int) -> dict[int, Position]:
    """Call on all ranks. Rank 0 gets all the positions that arrive in time; the others, theirs."""
    import torch.distributed as dist

    positions = {rank: own}
    if world_size == 1 or not (dist.is_available() and dist.is_initialized()):
        return positions
    store, prefix = dist.distributed_c10d._get_default_store(), f"shimkit/at/{next(_exchanges)}"
    if rank:
        _send(store, f"{prefix}/{rank}", pickle.dumps(own))
        return positions
    wait = _WAIT_SECONDS_AFTER_ERROR if sys.exc_info()[0] else _WAIT_SECONDS
    deadline = time.monotonic() + wait
    for peer in range(1, world_size):
        while (
            not (has_arrived := store.check([f"{prefix}/{peer}"])) and time.monotonic() < deadline
        ):
            time.sleep(0.005)
        if has_arrived:
            positions[peer] = pickle.loads(_receive(store, f"{prefix}/{peer}"))
    if missing := sorted(set(range(world_size)) - set(positions)):
        notify(
            f"Ranks {missing} did not join this checkpoint within {wait} s, so it lacks their "
            "positions in the data. A resume from it gives them rank 0's."
        )
    return positions


def _send(store: Any, key: str, payload: bytes) -> None:
    starts = range(0, len(payload), _CHUNK_BYTES)
    for index, start in enumerate(starts):
        store.set(f"{key}/{index}", payload[start : start + _CHUNK_BYTES])
    store.set(key, str(len(starts)))


def _receive(store: Any, key: str) -> bytes:
    keys = [f"{key}/{index}" for index in range(int(store.get(key)))]
    payload = b"".join(store.get(each) for each in keys)
    for each in (key, *keys):
        store.delete_key(each)
    return payload
