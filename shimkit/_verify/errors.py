"""What stops a verification before it has an answer."""

import functools
import os
from types import TracebackType

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = (_OUR_FOLDER, "<frozen importlib", functools.__file__)


class CannotVerifyError(ValueError):
    """The arguments, or what `build` returns, cannot be used. The message says why."""


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    """Keep the user's frames and their libraries', and drop shimkit's and the import system's."""
    kept = []
    while traceback is not None:
        if not traceback.tb_frame.f_code.co_filename.startswith(_PLUMBING):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
