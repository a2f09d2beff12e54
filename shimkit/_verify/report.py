"""What `verify` returns."""

import textwrap
from dataclasses import dataclass
from typing import NamedTuple

_WORDS = {True: "passed", False: "FAILED", None: "unproven"}
_INDENT = 22


class Finding(NamedTuple):
    """What one check saw. `ok` is None if the row budget, or the lack of rows, left it unproven."""

    ok: bool | None
    text: str
    remedy: str = ""  # For a failure that no switch cures.


@dataclass(frozen=True)
class Check:
    check: str
    ok: bool | None
    detail: str


class RankSize(NamedTuple):
    batches: int
    rows: int
    is_whole: bool


class Report:
    """`ok` is True if every check has passed, False if one has failed, and otherwise None."""

    def __init__(self, checks: list[Check], sizes: list[RankSize], note: str = "") -> None:
        self.checks = checks
        self._note = note
        self._sizes = sizes

    @property
    def ok(self) -> bool | None:
        results = {check.ok for check in self.checks}
        return False if False in results else None if None in results else True

    def __bool__(self) -> bool:
        return bool(self.ok)

    def __repr__(self) -> str:
        note = [textwrap.fill(self._note, 79, break_on_hyphens=False), ""] if self._note else []
        checks = map(_paragraph, self.checks)
        return "\n".join([*checks, "", *self._table(), "", *note, self._count()])

    def _table(self) -> list[str]:
        """Neighbouring ranks of one size share a line, so that a large job still fits a screen."""
        lines, first = [f"{'rank':>9}{'batches':>10}{'rows':>10}"], 0
        for rank, size in enumerate(self._sizes):
            if self._sizes[rank + 1 : rank + 2] != [size]:
                name = str(rank) if rank == first else f"{first}-{rank}"
                more = "" if size.is_whole else "  and more"
                lines.append(f"{name:>9}{size.batches:>10,}{size.rows:>10,}{more}")
                first = rank + 1
        return lines

    def _count(self) -> str:
        results = [check.ok for check in self.checks]
        return ", ".join(f"{results.count(ok)} {word.lower()}" for ok, word in _WORDS.items())


def _paragraph(check: Check) -> str:
    return textwrap.fill(
        check.detail,
        79,
        initial_indent=f"{check.check:<12}{_WORDS[check.ok]:<10}",
        subsequent_indent=" " * _INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )


def count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{plural if number != 1 else ''}"


def unread(rows: int) -> str:
    return f"in the {count(rows, 'row')} read; the rest lies beyond the row budget."
