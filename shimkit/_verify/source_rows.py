"""Judges `overlap` and `complete` below a step that makes other rows on each rank.

Packing, random augmentation and a mix's stopping point depend on what a rank reads, so their rows
cannot be compared with those of the unsplit stream. The rows that go into them can.
"""

from collections.abc import Callable
from typing import NamedTuple

from shimkit._verify import delivery_checks
from shimkit._verify.inner_steps import Step, Tap, has_cuts, layers_of, streams_of, wrapper_of
from shimkit._verify.oracles import Difference
from shimkit._verify.readings import Readings
from shimkit._verify.report import Finding, count

_HIDDEN = Finding(
    None,
    "the ranks make other rows than build(0, 1) does, as under packing or augmentation, in code "
    "that cannot be looked into. Verify the stream that this code reads.",
)


class _Below(NamedTuple):
    readings: Readings | None  # None if no place with comparable rows can be reached.
    name: str
    only_mixes: bool = False


def overlap(readings: Readings) -> Finding:
    below = _below(readings)
    if below is None or below.only_mixes:  # A mix leaves each row as it is.
        return delivery_checks.overlap(readings)
    return _judge(delivery_checks.overlap, below)


def complete(readings: Readings) -> Finding:
    below = _below(readings)
    finding = (
        _judge(delivery_checks.complete, below) if below else delivery_checks.complete(readings)
    )
    steps = [step for layer, _ in layers_of(readings.pipeline.sample) for step in layer]
    for mix in steps if finding.ok is not False else ():
        if not (mix.is_mix and (mix.stops_early or below) and (unread := _unread(readings, mix))):
            continue
        if not mix.stops_early:
            return Finding(False, f"interleave_datasets() leaves {unread} unread.")
        finding = finding._replace(
            text=f"{finding.text} But interleave_datasets() stops with its first source, and "
            f'leaves {unread} unread. stopping_strategy="all_exhausted" reads them all.'
        )
    return finding


def _judge(check: Callable[[Readings], Finding], below: _Below) -> Finding:
    if below.readings is None:
        return _HIDDEN
    finding = check(below.readings)
    text = finding.text.replace(" are delivered.", " reach it.")
    return finding._replace(text=f"judged on the input of {below.name}: {text}")


def _difference(readings: Readings) -> Difference[bytes]:
    rows = (row for each in readings.by_rank for row in each.rows)
    return Difference(readings.unsplit.rows, rows)


def _below(readings: Readings) -> _Below | None:
    """Return None where the rows that the stream delivers are the ones to judge."""
    built = readings.pipeline.sample
    if not (readings.pipeline.shows_rows and readings.unsplit.is_whole):
        return None
    layers, wrapper, top = list(layers_of(built)), wrapper_of(built), _difference(readings)
    mixes_from = [
        any(s.is_mix for layer, _ in layers[n:] for s in layer) for n in range(len(layers))
    ]
    if not (top.unknown or (top.lost and any(mixes_from))):
        return None
    if wrapper and top.unknown and (streams := streams_of(built)):
        inner = readings.at([Tap(index) for index in range(len(streams))])
        if (difference := _difference(inner)).repeated:  # The wrapper may split them itself.
            return _Below(None, wrapper)
        if not (difference.unknown and inner.unsplit.is_whole):
            return _Below(inner, wrapper)
    only_mixes = not (wrapper and top.unknown)
    for depth, (layer, others) in enumerate(layers):
        given = _difference(readings.at([step.output for step in layer] + others))
        is_mix = any(step.is_mix for step in layer)
        if not (given.unknown or (given.lost and mixes_from[depth])):
            return None  # The cause lies above, and is no step that may differ between ranks.
        inner = readings.at([tap for step in layer for tap in step.inputs] + others)
        taken = _difference(inner)
        only_mixes &= all(step.is_mix for step in layer)
        differs = taken.unknown or (taken.lost and any(mixes_from[depth + 1 :]))
        if not (differs and inner.unsplit.is_whole):
            names = " and ".join(dict.fromkeys(step.name for step in layer))
            return _Below(inner, names, only_mixes) if given.unknown or is_mix else None
    return _Below(None, "") if top.unknown and not has_cuts(built) else None


def _unread(readings: Readings, mix: Step) -> str:
    """Count the rows of the mix's inputs that no rank reads."""
    given = readings.at([mix.output]).by_rank
    if not all(each.is_whole for each in given):
        return ""
    sources = [readings.at([tap]).unsplit for tap in mix.inputs]
    rows = [row for each in sources for row in each.rows]
    difference = Difference(rows, (row for each in given for row in each.rows))
    is_whole = all(each.is_whole for each in sources)
    # Rows that were packed below the mix can only be counted.
    unread = difference.lost.total() - difference.unknown.total()
    if unread <= 0 or (difference.unknown and not mix.stops_early):
        return ""
    return f"{unread:,} of {'the first ' * (not is_whole)}{count(len(rows), 'source row')}"
