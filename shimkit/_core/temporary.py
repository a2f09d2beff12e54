"""Wraps a function for the length of a `with` block."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from shimkit._core.patch import Fix, Patch


@contextlib.contextmanager
def temporarily(
    owner: object, name: str, fix: Fix, *, once: bool = False, patch: Patch | None = None
) -> Iterator[None]:
    """Send calls of `owner.name` to `fix(upstream, *args, **kwargs)`, then leave `owner` as it was.

    On one instance `upstream` is bound already; on a class, `fix` gets the instance as well. Blocks
    on the same attribute nest, the latest outermost, and may end in any order. The wrapper comes
    off early as its first call begins, if `once` is set, and when `patch` is switched off.
    """
    from shimkit._core.slot import LOCK, Slot  # Without wrapt, a pack must still import.

    def end() -> None:
        with LOCK:
            if slot in undo_steps:
                del undo_steps[slot]
                slot.release()

    def call_once(*args: Any, **kwargs: Any) -> Any:
        end()
        return fix(slot.upstream, *args, **kwargs)

    undo_steps: dict[object, Callable[[], None]] = patch.undo_steps if patch else {}
    with LOCK:
        slot = Slot(owner, name)
        slot.call = call_once if once else functools.partial(fix, slot.upstream)
        slot.install()
        undo_steps[slot] = end
    try:
        yield
    finally:
        end()
