"""The checks that need no resume: `repeatable`, `overlap`, `complete` and `balance`."""

import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

from shimkit._verify.oracles import Difference
from shimkit._verify.readings import Reading, Readings
from shimkit._verify.report import Finding, count, unread

_NO_ROWS = Finding(None, "there are no rows to judge.")
_NO_VIEW = Finding(
    None,
    "the loader's wrapper works on whole batches, which hide the rows. Verify the loader itself.",
)
_SPLIT_REMEDY = (
    "Split the stream once, with split_dataset_by_node(stream, rank, world_size), and give every "
    "rank the same seed for any shuffle before the split."
)
_PADDING_REMEDY = (
    "DistributedSampler repeats a few rows to make the ranks equal. That is harmless in training; "
    "its drop_last=True drops a few instead."
)


class _Reader(NamedTuple):
    rank: int
    worker: int  # -1 without workers.


def repeatable(readings: Readings) -> Finding:
    for rank, first in enumerate(readings.by_rank):
        if first.has_stalled:
            continue
        rows, again = first.rows, readings.read_rank(rank, "rereading").rows
        if rows != again:
            pairs = enumerate(itertools.zip_longest(rows, again))
            start = next(index for index, (one, other) in pairs if one != other)
            changed = Difference(rows, again).lost.total()
            how = f"{changed:,} of {len(rows):,} rows did not come again" if changed else "in order"
            how = how if changed or len(rows) == len(again) else "the second is longer"
            return Finding(
                False,
                f"two builds of rank {rank} differ from row {start:,} on ({how}).",
                "Give every shuffle, interleaving and random transform a fixed seed, and sort "
                "lists of files.",
            )
    return held(readings.by_rank, "two builds agree", "on all {rows}.")


def overlap(readings: Readings) -> Finding:
    reached: dict[bytes, set[_Reader]] = defaultdict(set)
    for rank, reading in enumerate(readings.by_rank):
        for batch in reading.batches:
            for row in batch.rows:
                reached[row].add(_Reader(rank, -1 if batch.worker is None else batch.worker))
    occurs = Counter(readings.unsplit.rows)
    shared = [readers for row, readers in reached.items() if len(readers) > max(occurs[row], 1)]
    if twins := _identical_ranks(readings):
        return twins
    if not readings.pipeline.shows_rows:
        return _NO_VIEW
    if not shared:
        return held(readings.by_rank, "no row is shared", "among {rows}.")

    # Neighbours only: all pairs would be a million for each row on a thousand ranks.
    pairs = Counter(pair for readers in shared for pair in itertools.pairwise(sorted(readers)))
    one, other = min(pairs, key=lambda pair: (-pairs[pair], pair))
    if one.rank != other.rank:
        who = f"ranks {one.rank} and {other.rank}"
        both = sum({one.rank, other.rank} <= {each.rank for each in readers} for readers in shared)
        total = len(set(readings.by_rank[one.rank].rows))
        is_padding = readings.pipeline.pads_ranks and len(shared) < readings.pipeline.ranks
        remedy = _PADDING_REMEDY if is_padding else _SPLIT_REMEDY
    else:
        who = f"workers {one.worker} and {other.worker} of rank {one.rank}"
        both = sum({one, other} <= readers for readers in shared)
        total = sum(one in readers for readers in reached.values())
        remedy = "Have each worker take its own share, by torch.utils.data.get_worker_info()."
    text = f"{who} share {both:,} of {count(total, 'row')}"
    text += f" ({len(shared):,} are shared in all)." if len(shared) > both else "."
    if readings.unsplit.is_whole:
        return Finding(False, text, remedy)
    # The unread rest may hold true duplicates of a few rows, but hardly of most.
    caveat = " Their second copies could lie beyond the row budget"
    if 2 * both < total:
        return Finding(None, f"{text}{caveat}: raise it to know.")
    return Finding(False, f"{text}{caveat} only if most rows occur twice.", remedy)


def _identical_ranks(readings: Readings) -> Finding | None:
    """A stream that repeats itself has each row often enough to hide that it was never split."""
    first, *others = (reading.rows for reading in readings.by_rank)
    delivered = len(first) + sum(map(len, others))
    is_too_much = not readings.unsplit.is_whole or delivered > len(readings.unsplit.rows)
    if is_too_much and len(set(first)) > 1 and first in others:
        twin, rows = others.index(first) + 1, len(first)
        text = f"ranks 0 and {twin} share {rows:,} of {count(rows, 'row')}."
        return Finding(False, text, _SPLIT_REMEDY)
    return None


def complete(readings: Readings) -> Finding:
    expected = readings.unsplit.rows
    if not expected:
        return _NO_ROWS
    if not readings.pipeline.shows_rows:
        return _NO_VIEW
    difference = Difference(expected, (row for each in readings.by_rank for row in each.rows))
    lost = difference.lost.total()
    if not lost:
        if readings.unsplit.is_whole:
            return Finding(True, f"all {count(len(expected), 'row')} are delivered.")
        return Finding(None, f"nothing is missing {unread(len(expected))}")
    if not all(reading.is_whole for reading in readings.by_rank):
        return Finding(
            None,
            f"{len(expected) - lost:,} of the first {count(len(expected), 'row')} were delivered "
            "within the row budget; the others may come later.",
        )
    text = f"{lost:,} of {count(len(expected), 'row')} reach no rank."
    if readings.pipeline.drops_last and not difference.unknown:
        return Finding(False, text, "drop_last drops the short last batch of each rank and worker.")
    if difference.unknown and readings.unsplit.is_whole:
        return Finding(
            False,
            f"{text} The ranks deliver {difference.unknown.total():,} that build(0, 1) does not.",
            "A take() or skip() gives other rows after a split, and so does a shuffle before one: "
            "verify the stream up to that step.",
        )
    return Finding(
        False,
        text,
        "Look for a stream that is split twice, a shuffle whose seed differs between ranks, a "
        "skip() or take() after the split, and a sampler's drop_last.",
    )


def balance(readings: Readings) -> Finding:
    sizes = [len(reading.batches) for reading in readings.by_rank]
    ended = [rank for rank, reading in enumerate(readings.by_rank) if reading.is_whole]
    for rank, reading in enumerate(readings.by_rank):
        if reading.has_stalled:
            return Finding(
                False,
                f"rank {rank} gave no row for {readings.timeout} s, "
                f"after {count(sizes[rank], 'batch')}.",
                "An endless stream spins when its share is empty or filtered away. If it is only "
                "slow, raise the timeout.",
            )
    if not any(sizes):
        return Finding(False, "no rank has a batch.", "Check the data files, and the filters.")
    if not ended:
        return Finding(
            None, f"each rank has over {count(min(sizes), 'batch')}, where the budget ends."
        )
    shortest = min(ended, key=sizes.__getitem__)
    is_cut = [not reading.is_whole for reading in readings.by_rank]
    longest = max(range(len(sizes)), key=lambda rank: sizes[rank] + is_cut[rank])
    if sizes[longest] + is_cut[longest] > sizes[shortest]:
        return Finding(
            False,
            f"rank {shortest} has {count(sizes[shortest], 'batch')}, and rank {longest} has "
            f"{'over ' * is_cut[longest]}{sizes[longest]:,}: it would wait for ever for rank "
            f"{shortest}.",
            "Give the ranks equal numbers of rows, or end each epoch together, with "
            "SHIMKIT_ENABLE='*-even-epochs' or shimkit.lockstep(loader)."
            if sizes[shortest]
            else "Use at least as many shards as ranks, and see that no filter empties one.",
        )
    if any(is_cut):
        return Finding(None, f"rank {is_cut.index(True)} goes on beyond the row budget.")
    return Finding(True, f"each rank has {count(sizes[0], 'batch')}.")


def held(read: list[Reading], what: str, where: str) -> Finding:
    """Report that nothing was wrong: a pass, unless some of the stream is unread."""
    rows = sum(len(reading.rows) for reading in read)
    if not rows:
        return _NO_ROWS
    if all(reading.is_whole for reading in read):
        return Finding(True, f"{what} {where.format(rows=count(rows, 'row'))}")
    return Finding(None, f"{what} {unread(rows)}")
