"""Brings every rank's position to rank 0, for trainers whose checkpoint only that rank writes.

It goes through the process group's store, and not a collective: a rank that saves alone, as after
an exception, must still get to write its checkpoint. A position is there only while its rank is
saving, so such a save leaves nothing that a later one could mistake for its own.
"""

import contextlib
import pickle
import sys
import time
from collections.abc import Iterator
from typing import Any

from shimkit._streams.loader_state import Position, notify

_WAIT_SECONDS = 60
_SHORT_WAIT_SECONDS = 5  # After an exception, and for ranks that also missed the save before.
_CHUNK_BYTES = 4 << 20  # A TCPStore refuses values over 8 MB.

_missed_last_save: set[int] = set()


class Exchange:
    """The positions of one save, loader by loader."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self.world_size = rank, world_size
        self._loaders = 0

    def gather(self, own: Position) -> dict[int, Position]:
        """Call on all ranks. Rank 0 gets the positions that arrive in time; the others, theirs."""
        if self.world_size == 1 or (store := _store()) is None:
            return {self._rank: own}
        loader, self._loaders = self._loaders, self._loaders + 1
        if self._rank:
            _send(store, _key(loader, self._rank), pickle.dumps(own))
            return {self._rank: own}
        return {0: own} | self._collect(store, loader)

    def withdraw(self) -> None:
        if self._rank and self._loaders and (store := _store()) is not None:
            with contextlib.suppress(RuntimeError):  # The store's host may have finished.
                for loader in range(self._loaders):
                    store.delete_key(_key(loader, self._rank))

    def _collect(self, store: Any, loader: int) -> dict[int, Position]:
        is_unlikely = sys.exc_info()[0] or _missed_last_save
        wait = _SHORT_WAIT_SECONDS if is_unlikely else _WAIT_SECONDS
        peers, deadline = range(1, self.world_size), time.monotonic() + wait
        payloads = {peer: _receive(store, _key(loader, peer), deadline) for peer in peers}
        _missed_last_save.clear()
        _missed_last_save.update(peer for peer in peers if not payloads[peer])
        if _missed_last_save:
            notify(
                f"Ranks {sorted(_missed_last_save)} did not join this checkpoint within {wait} s, "
                "so it lacks their positions in the data. A resume from it gives them rank 0's.",
                key="ranks that did not save",
            )
        return {peer: pickle.loads(payload) for peer, payload in payloads.items() if payload}


@contextlib.contextmanager
def exchanging_positions(rank: int, world_size: int) -> Iterator[Exchange]:
    """Goes around a whole save, which has to end in a barrier."""
    exchange = Exchange(rank, world_size)
    try:
        yield exchange
    finally:
        exchange.withdraw()


def _store() -> Any:
    import torch.distributed as dist

    has_group = dist.is_available() and dist.is_initialized()
    return dist.distributed_c10d._get_default_store() if has_group else None


def _key(loader: int, rank: int) -> str:
    return f"shimkit/at/{loader}/{rank}"


def _send(store: Any, key: str, payload: bytes) -> None:
    starts = range(0, len(payload), _CHUNK_BYTES)
    for index, start in enumerate(starts):
        store.set(f"{key}/{index}", payload[start : start + _CHUNK_BYTES])
    store.set(key, str(len(starts)))


def _receive(store: Any, key: str, deadline: float) -> bytes:
    # Adding 0 reads a number and, unlike `get`, does not block on a key that has been withdrawn.
    while not (chunks := store.add(key, 0)):
        if time.monotonic() >= deadline:
            return b""
        time.sleep(0.005)
    keys = [f"{key}/{index}" for index in range(chunks)]
    payload = b"".join(store.get(each) for each in keys)
    for each in (key, *keys):
        store.delete_key(each)
    return payload
