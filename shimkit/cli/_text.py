"""What the commands share: layout, colour and the reading of ids."""

import os
import sys
import textwrap
from collections.abc import Iterable

from shimkit._core.settings import select

WIDTH = 79
_COLOURS = {
    **dict.fromkeys(("applied", "pending", "fixed", "protected"), "32"),
    **dict.fromkeys(("disabled", "opt-in", "partly protected", "perhaps protected"), "33"),
    **dict.fromkeys(("failed", "broken", "not protected"), "31"),
}


class UsageError(Exception):
    """The command line is wrong; the message says how."""


def selected_ids(patterns: Iterable[str]) -> set[str]:
    try:
        return select(patterns)
    except ValueError as error:
        raise UsageError(error) from None


def fill(text: str, lead: str = "") -> str:
    """Wrap `text` after `lead`, with a hanging indent. Ids and links are never split."""
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def paint(word: str) -> str:
    """Colour a state or verdict, if a person is looking."""
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    if plain or word not in _COLOURS or not sys.stdout.isatty():
        return word
    return f"\x1b[{_COLOURS[word]}m{word}\x1b[0m"
