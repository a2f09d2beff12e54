"""Carries the ranks' notes. Each rank has one, which replaces the one before.

Never through the job's own client of the store: that serves one call at a time, and a thread of the
job may be waiting in it. Nor in a `file://` store, whose file keeps every value that it is given.
"""

import atexit
import contextlib
import json
import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any
from weakref import WeakKeyDictionary

from shimkit._shards.collectives import Groups
from shimkit._shards.notes import Note

_KEY = "shimkit-note-"
_boards: WeakKeyDictionary[Any, "Board | None"] = WeakKeyDictionary()  # By default group.


class Board:
    """It never waits for a note, and never raises."""

    def __init__(self, store: Any) -> None:
        self._store = store  # None once its host has finished, as each try logs a stack trace.
        self._lock = threading.RLock()  # Or a watchdog could post an older note over a newer one.
        self._is_in_use = False
        self._known_keys: set[str] = set()
        self._attempt = [os.environ.get(n) for n in ("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT")]

    def post(self, make_note: Callable[[], Note | None]) -> None:
        with self._turn() as store:
            if store and (note := make_note()):
                store.set(f"{_KEY}{note.rank}", json.dumps([*self._attempt, note]))

    def read(self, ranks: Iterable[int]) -> dict[int, Note]:
        """Return the notes of those of `ranks` that have one."""
        keys, entries = [f"{_KEY}{rank}" for rank in ranks], []
        with self._turn() as store:
            if keys and self._known_keys.issuperset(keys) and hasattr(store, "multi_get"):
                texts = store.multi_get(keys)
            else:  # Unlike `get`, `compare_set` does not block on a missing key.
                texts = [store.compare_set(key, "", " ") for key in keys if store]
                self._known_keys.update(keys if store else ())
            entries = [json.loads(text) for text in texts if text.strip()]
        own_node, own_restarts = self._attempt
        # The store outlives a `torchrun` restart. Each node counts restarts by itself, so another
        # node's old note is only replaced, which happens ahead of the run's first collective.
        notes = (
            Note.from_json(values)
            for node, restarts, values in entries
            if node != own_node or restarts == own_restarts
        )
        return {note.rank: note for note in notes}

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Any]:
        """Give the store to one caller at a time, and None to one that has interrupted that one.

        The garbage collector may end an abandoned pass anywhere, also in the middle of a post.
        """
        with self._lock:
            was_in_use = self._is_in_use
            try:
                self._is_in_use = True
                yield None if was_in_use else self._store
            except (RuntimeError, OSError, json.JSONDecodeError):
                self._store = None
            finally:
                self._is_in_use = was_in_use


class _Files:
    """As much of a store as a board needs, with one file for each key."""

    def __init__(self, prefix: str, rank: int) -> None:
        self._prefix, self._pid = prefix, os.getpid()
        atexit.register(self._remove, f"{prefix}{_KEY}{rank}")

    def _remove(self, own_file: str) -> None:
        if self._pid == os.getpid():
            self._prefix = os.devnull + os.sep  # The watchdog's next post fails, and is its last.
            with contextlib.suppress(OSError):
                os.remove(own_file)

    def set(self, key: str, text: str) -> None:
        # Never emptied first: ext4 would then write it to disk on closing, which takes 1 ms.
        with self._open(key, os.O_CREAT) as file:
            file.write(text.encode())
            file.truncate()

    def compare_set(self, key: str, expected: str, blank: str) -> bytes:
        with contextlib.suppress(FileNotFoundError), self._open(key) as file:
            return file.read()
        return blank.encode()

    @contextlib.contextmanager
    def _open(self, key: str, flags: int = 0) -> Iterator[IO[bytes]]:
        import fcntl

        descriptor = os.open(self._prefix + key, os.O_RDWR | flags, 0o666)
        with open(descriptor, "r+b", buffering=0) as file:
            fcntl.lockf(file, fcntl.LOCK_EX)  # A loader's forked worker would inherit an `flock`.
            yield file


def board_of(groups: Groups) -> Board | None:
    """Return None if the job's store is of another kind, or its host has gone."""
    import torch.distributed as dist

    if dist.group.WORLD not in _boards:
        try:
            _boards[dist.group.WORLD] = Board(_connect(groups.store()))
        except (RuntimeError, OSError, AttributeError):
            _boards[dist.group.WORLD] = None
    return _boards[dist.group.WORLD]


def _connect(store: Any) -> Any:
    import torch.distributed as dist

    base = store
    while isinstance(base, dist.PrefixStore):
        base = base.underlying_store
    if isinstance(base, dist.FileStore) and os.name == "posix":
        # An earlier job with the same path may have left its notes.
        job = store.compare_set("shimkit/job", "", uuid.uuid4().hex[:8]).decode()
        return _Files(f"{os.path.abspath(base.path)}.{job}.", dist.get_rank())
    if not isinstance(base, dist.TCPStore):
        raise OSError("a store of another kind")
    # A new client would keep trying to reach a host that has finished, until the job's timeout.
    socket.create_connection((base.host, base.port), timeout=10).close()
    # A clone keeps the prefixes of the keys, but is new in torch 2.8.
    return store.clone() if hasattr(store, "clone") else dist.TCPStore(base.host, base.port)
