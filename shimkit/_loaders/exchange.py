"""What the ranks of a job tell each other about a save or a resume."""

import contextlib
import os
import pickle
import time
import uuid
from typing import Any, TypeVar

from shimkit._loaders.position import Entry
from shimkit._streams.side_table import SideTable

_WAIT_SECONDS = 3
_CHUNK_BYTES = 4 << 20  # A TCPStore refuses values over 8 MB.
_T = TypeVar("_T")

Entries = dict[Any, Entry]  # By the loader's name or index.


class _Connection:
    store: Any = None
    attempt = ""


_connections = SideTable(_Connection)  # By the process group.


def _connect() -> _Connection:
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return _Connection()
    connection = _connections[dist.group.WORLD]
    if connection.store is None:
        store = dist.distributed_c10d._get_default_store()
        # torchrun's store outlives a restart, with all that the ranks had left in it.
        key = f"shimkit/attempt/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        with contextlib.suppress(RuntimeError):  # The store's host may have finished.
            # A client is busy for as long as a thread of the job waits on it.
            store = store.clone() if hasattr(store, "clone") else store
            connection.attempt = store.compare_set(key, "", uuid.uuid4().hex).decode()
            connection.store = dist.PrefixStore(f"shimkit/{connection.attempt}", store)
    return connection


def attempt() -> str:
    """Return a name that all ranks of this launch share, and no other launch. It waits for none."""
    return _connect().attempt


def from_all_ranks(value: _T) -> list[_T]:
    """A collective: call it only where upstream makes all ranks meet."""
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def merge(own: Entries, others: Entries) -> None:
    """Add another process's positions, if they are from the same save."""
    for name in own.keys() & others.keys():
        if own[name]["stamp"] == others[name]["stamp"]:
            own[name]["positions"] |= others[name]["positions"]


class Mailbox:
    """Brings the positions of one save to rank 0, where that rank writes without the others.

    It goes through the process group's store. A collective would keep the file from being written
    after an exception or a signal, when the others may never come.
    """

    def __init__(self, process: int, processes: int) -> None:
        self._process, self._entries = process, Entries()
        self._awaited = set() if process else set(range(1, processes))

    def deliver(self, entries: Entries) -> None:
        """Call on each rank, before the write. On rank 0, `entries` gain what comes in time."""
        self._entries = entries
        if not entries or (store := _connect().store) is None:
            return
        with contextlib.suppress(RuntimeError):
            if self._process:
                _send(store, str(self._process), pickle.dumps(entries))
                return
            deadline = time.monotonic() + _WAIT_SECONDS
            while self._awaited and time.monotonic() < deadline:
                time.sleep(0 if self._collect(store) else 0.01)
            for peer in self._awaited:
                store.set(f"{peer}/late", "")

    def close(self) -> bool:
        """Call after the save's barrier. Say whether `entries` have gained late positions."""
        if not self._entries or (store := _connect().store) is None:
            return False
        with contextlib.suppress(RuntimeError):
            if self._process and not store.check([f"{self._process}/late"]):
                store.delete_key(str(self._process))  # Rank 0 may not have been saving.
            late = set(self._awaited)
            self._collect(store)
            for peer in late:
                store.delete_key(f"{peer}/late")
            return late != self._awaited
        return False

    def _collect(self, store: Any) -> bool:
        payloads = {peer: _receive(store, str(peer)) for peer in self._awaited}
        for peer, payload in payloads.items():
            if payload:
                merge(self._entries, pickle.loads(payload))
                self._awaited.remove(peer)
        return any(payloads.values())


def _send(store: Any, key: str, payload: bytes) -> None:
    starts = range(0, len(payload), _CHUNK_BYTES)
    for index, start in enumerate(starts):
        store.set(f"{key}/{index}", payload[start : start + _CHUNK_BYTES])
    store.set(key, str(len(starts)))


def _receive(store: Any, key: str) -> bytes:
    # Adding 0 reads a number and, unlike `get`, does not block on a key that has been withdrawn.
    chunks = store.add(key, 0) if store.check([key]) else 0
    keys = [f"{key}/{index}" for index in range(chunks)]
    payload = b"".join(map(store.get, keys))
    for each in (key, *keys) if keys else ():
        store.delete_key(each)
    return payload
