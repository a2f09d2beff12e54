"""What has been read from one checkpoint, and what follows from it."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shimkit._inspect import inert
from shimkit._loaders.files import files_cut_short

EARLIER = "Resume from an earlier checkpoint."
FROM_NOW_ON = "Resume with shimkit, and the checkpoints from then on are exact."


class Verdict(enum.Enum):
    """From the best to the worst."""

    EXACT = "exact"
    UNPROVEN = "unproven"
    LOSES_ROWS = "loses rows"
    STARTS_OVER = "starts over"
    FAILS = "fails"

    @property
    def ok(self) -> bool | None:
        return None if self is Verdict.UNPROVEN else self is Verdict.EXACT


class Finding(NamedTuple):
    check: str
    verdict: Verdict
    text: str
    remedy: str = ""


class RankPosition(NamedTuple):
    """A line of the table. None stands for what the checkpoint does not say."""

    loader: str
    rank: int | None
    epoch: int | None
    batches: int | None
    rows: int | None
    has_ended: bool
    way_back: str


@dataclass
class Checkpoint:
    path: Path
    kind: str
    step: int | None = None
    layout: dict[str, Any] = field(default_factory=dict)  # As much of a `Layout` as is known.
    versions: dict[str, str] = field(default_factory=dict)
    patches: list[str] | None = None
    loader_format: int | None = None
    positions: list[RankPosition] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        verdicts = (each.verdict for each in self.findings)
        return max(verdicts, key=list(Verdict).index, default=Verdict.UNPROVEN)

    def find(self, check: str, verdict: Verdict, text: str, remedy: str = "") -> None:
        if (finding := Finding(check, verdict, text, remedy)) not in self.findings:
            self.findings.append(finding)

    def fail(self, file: Path, problem: str) -> None:
        name = file.name if file == self.path else file.relative_to(self.path)
        self.find("files", Verdict.FAILS, f"{name} {problem}.", EARLIER)

    def check_files(self, patterns: Iterable[str]) -> None:
        for name in files_cut_short(str(self.path), patterns):
            self.fail(self.path / name, "is cut short or damaged")

    def load(self, file: Path) -> dict[str, Any]:
        """Return a file without which a resume fails. It is empty if that is so."""
        try:
            content = inert.load(file)
        except FileNotFoundError:
            self.fail(file, "is missing")
        except inert.DamagedError as error:
            self.fail(file, str(error))
        else:
            if isinstance(content, dict):
                return content
            self.fail(file, "is cut short or damaged")
        return {}


def load_if_sound(file: Path) -> dict[str, Any]:
    """Return a file that a resume can do without."""
    try:
        content = inert.load(file)
    except (FileNotFoundError, inert.DamagedError):
        return {}
    return content if isinstance(content, dict) else {}


def count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{plural * (number != 1)}"


def ranks_named(ranks: Iterable[int]) -> str:
    first, *others = sorted(ranks)
    if len(others) > 4:
        return f"rank {first} and {len(others):,} more"
    return f"rank{'s' * bool(others)} {', '.join(map(str, [first, *others]))}"
