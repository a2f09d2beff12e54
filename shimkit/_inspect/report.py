"""Turns what has been found into records, and into text for a person."""

import itertools
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shimkit._inspect.checkpoint import Checkpoint, Finding, RankPosition, Verdict, count

_WIDTH, _INDENT = 79, 10
_LINES_OF_RANKS = 12
_CHECKS = ("files", "position", "ranks", "order", "stream", "versions")
_LAYOUT = {
    "ranks": "data-parallel ranks",
    "workers": "workers",
    "batch_size": "batch size",
    "accumulation": "accumulation",
}
_OUTCOMES = {
    Verdict.EXACT: "A resume with shimkit, on the same data, goes on at the right row.",
    Verdict.UNPROVEN: "The checkpoint alone cannot tell whether a resume goes on at the right row.",
    Verdict.LOSES_ROWS: "A resume skips rows that were never trained on.",
    Verdict.STARTS_OVER: "A resume reads the epoch's data from the start again.",
    Verdict.FAILS: "A resume stops with an error.",
}


def records(checkpoints: list[Checkpoint], root: Path) -> list[dict[str, Any]]:
    found = [record for each in checkpoints for record in _records_of(each)]
    if is_a_run(checkpoints, root):
        best = _best_of(checkpoints)
        ok = best.verdict.ok if best else False
        found.append(_record(best, "newest", ok, _advice(checkpoints, root)))
    return found


def _record(
    checkpoint: Checkpoint | None, check: str, ok: bool | None, detail: str, **more: Any
) -> dict[str, Any]:
    path = checkpoint and str(checkpoint.path)
    return {"checkpoint": path, "check": check, "ok": ok, "detail": detail, **more}


def _records_of(checkpoint: Checkpoint) -> Iterator[dict[str, Any]]:
    for each in checkpoint.findings:
        yield _record(checkpoint, each.check, each.verdict.ok, _detail(each))
    yield _record(
        checkpoint,
        "resume",
        checkpoint.verdict.ok,
        _OUTCOMES[checkpoint.verdict],
        verdict=checkpoint.verdict.value,
        kind=checkpoint.kind,
        step=checkpoint.step,
        layout=checkpoint.layout,
        versions=checkpoint.versions,
        patches=checkpoint.patches,
        positions=[each._asdict() for each in checkpoint.positions],
    )


def _detail(finding: Finding) -> str:
    return f"{finding.text} {finding.remedy}".strip()


def is_a_run(checkpoints: list[Checkpoint], root: Path) -> bool:
    return root in checkpoints[0].path.parents


def text(checkpoints: list[Checkpoint], root: Path) -> str:
    if not is_a_run(checkpoints, root):
        return _text_of(checkpoints[0])
    names = [printable(each.path.relative_to(root)) for each in checkpoints]
    rows = [
        [name, _number(each.step), each.verdict.value]
        for name, each in zip(names, checkpoints, strict=True)
    ]
    header, *lines = _table([["checkpoint", "step", "resume"], *rows], numbers=[1])
    parts, said = [header], ""
    for line, each in zip(lines, checkpoints[:-1], strict=False):
        reason = next((f.text for f in each.findings if f.verdict is each.verdict), "")
        reason = "" if each.verdict.ok else reason
        parts += [line, *([_fill(reason, "    ")] if reason not in ("", said) else [])]
        said = reason
    summary = "\n".join([*parts, lines[-1]])
    return "\n\n".join([summary, _text_of(checkpoints[-1]), _fill(_advice(checkpoints, root))])


def _best_of(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    sound = [each for each in checkpoints if each.verdict.ok]
    unproven = [each for each in checkpoints if each.verdict.ok is None]
    return next(reversed(sound or unproven), None)


def _advice(checkpoints: list[Checkpoint], root: Path) -> str:
    best = _best_of(checkpoints)
    if best is None:
        opening = [each for each in checkpoints if each.verdict is not Verdict.FAILS]
        names = [f" The newest that opens is {x.path.relative_to(root)}." for x in opening[-1:]]
        return "No checkpoint here is sound." + "".join(names)
    name = best.path.relative_to(root)
    if not best.verdict.ok:
        return f"No checkpoint here is proven sound. The newest with no known fault is {name}."
    later = [x for x in checkpoints[checkpoints.index(best) :] if x.verdict.ok is None]
    doubt = [f" {each.path.relative_to(root)} is newer, and unproven." for each in later[-1:]]
    return f"The newest sound checkpoint is {name}." + "".join(doubt)


def _text_of(checkpoint: Checkpoint) -> str:
    step = "" if checkpoint.step is None else f", step {checkpoint.step:,}"
    head = [printable(f"{checkpoint.path}: {checkpoint.kind}{step}")]
    layout = [
        f"{word} {checkpoint.layout[k]}" for k, word in _LAYOUT.items() if k in checkpoint.layout
    ]
    layout += ["rank 0 reads for all"] * (checkpoint.layout.get("split") == "dispatch")
    if layout:
        head.append(_paragraph("layout", ", ".join(layout)))
    if checkpoint.positions or checkpoint.versions:
        head.append(_paragraph("saved by", _writers(checkpoint)))
    if checkpoint.patches:
        head.append(_paragraph("patches", _patches(checkpoint.patches)))
    findings = sorted(checkpoint.findings, key=lambda each: _CHECKS.index(each.check))
    judgement = [
        _paragraph(check, " ".join(each.text for each in same))
        for check, same in itertools.groupby(findings, lambda each: each.check)
    ]
    verdict = checkpoint.verdict
    judgement.append(_paragraph("resume", f"{verdict.value.upper()}. {_OUTCOMES[verdict]}"))
    if remedies := dict.fromkeys(f.remedy for f in findings if f.remedy and f.verdict is verdict):
        judgement.append(_paragraph("to do", " ".join(remedies)))
    blocks = [head, _positions(checkpoint.positions), judgement]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _writers(checkpoint: Checkpoint) -> str:
    versions = [f"{name} {version}" for name, version in checkpoint.versions.items()]
    if "shimkit" in checkpoint.versions:
        return ", ".join(sorted(versions, key=lambda each: not each.startswith("shimkit ")))
    if checkpoint.loader_format:
        return ", ".join(["shimkit 0.2.0", *versions])
    return ", ".join([*versions, "shimkit" if checkpoint.patches else "no trace of shimkit"])


def _patches(ids: list[str]) -> str:
    if len(ids) <= 4:
        return ", ".join(ids)
    libraries = [each.partition("-")[0] for each in ids]
    counts = [f"{libraries.count(name)} {name}" for name in dict.fromkeys(libraries)]
    return f"{', '.join(counts)} (--json lists them)"


def _positions(positions: list[RankPosition]) -> list[str]:
    """Neighbouring ranks at one position share a line, so that a large job still fits a screen."""
    if not positions:
        return []
    rows = []
    for _, group in itertools.groupby(positions, lambda each: each._replace(rank=None)):
        first, *others = group
        rank = _number(first.rank) + "".join(f"-{each.rank}" for each in others[-1:])
        counts = map(_number, (first.epoch, first.batches, first.rows))
        rows.append([printable(first.loader), rank, *counts, first.way_back])
    table = [["loader", "rank", "epoch", "batches", "rows", "on resume"], *rows[:_LINES_OF_RANKS]]
    if len({each.loader for each in positions}) == 1:
        table = [["", *row[1:]] for row in table]
    more = len(rows) - _LINES_OF_RANKS
    rest = [f"  and {count(more, 'more line')} (--json lists them)"] * (more > 0)
    return _table(table, numbers=[1, 2, 3, 4]) + rest


def _table(rows: list[list[str]], numbers: list[int]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            (str.rjust if index in numbers else str.ljust)(cell, widths[index])
            for index, cell in enumerate(row)
        ).rstrip()
        for row in rows
    ]


def _number(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else "-"


def printable(value: object) -> str:
    """A name in a checkpoint must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(value))


def _paragraph(label: str, detail: str) -> str:
    return _fill(detail, f"{label:<{_INDENT}}")


def _fill(detail: str, lead: str = "") -> str:
    return textwrap.fill(
        printable(detail),
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
