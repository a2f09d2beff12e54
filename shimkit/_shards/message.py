"""How the guards say what they saw, and what to do about it."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shimkit._core.errors import EmptyShardError, ShimkitWarning
from shimkit._core.settings import DISABLE, is_strict, warn_once
from shimkit._shards.notes import Note
from shimkit._shards.verdict import has_drifted, has_fewer_batches, is_left_mid_pass

STREAM_CAUSES = (
    "a filter rejects every row of the files dealt to this rank (set_epoch deals them anew)",
    "there are fewer files or rows than ranks, or than one batch with drop_last",
    "the data is a one-shot iterator that is used up",
)
STREAM_REMEDIES = (
    "filter the data before sharding it, or split it into more files that each keep some rows",
    "use fewer ranks, or turn drop_last off",
    "give the loader a dataset that starts again on each iteration",
)
_UNEVEN_CAUSES = (
    "the files differ in size, or their number is no multiple of the ranks'",
    "a filter keeps more rows on some ranks than on others",
    "a callback or hook ended the epoch on some ranks only",
)
_EVALUATION_REMEDIES = (
    "give all ranks the same number of evaluation batches, by padding or by dropping the rest",
    "evaluate on a dataset with a length, and let the trainer split it",
)
_MOST_RANGES = 8

_logged: set[str] = set()


class StrictEmptyShardError(EmptyShardError, ShimkitWarning):
    """What a guard's warning becomes under `SHIMKIT_STRICT`."""


class Reporter(NamedTuple):
    """One guard's messages, on the rank at `place` (its rank and the world size)."""

    patch_id: str
    trainer: str
    place: tuple[int, int]
    causes: Sequence[str] = STREAM_CAUSES
    remedies: Sequence[str] = STREAM_REMEDIES
    uneven_remedies: Sequence[str] = ()

    def error(self, epoch: int, detail: str) -> EmptyShardError:
        """Return the error for this rank's empty shard."""
        return EmptyShardError(self._describe(self.place[0], epoch, detail))

    def warn(self, epoch: int, detail: str) -> None:
        warn(str(self.error(epoch, detail)), key=f"{self.trainer}: {detail}")

    def uneven(self, mine: Note, peer: Note, others: Iterable[Note], outcome: str) -> str:
        """Describe two ranks whose training shards differ, and where the `others` stand."""
        ours, theirs = mine.progress, peer.progress
        peer_is_short = (theirs.passes, theirs.ran_out) > (ours.passes, ours.ran_out)
        for is_short in (is_left_mid_pass, has_fewer_batches, has_drifted):
            if is_short(ours, theirs) != is_short(theirs, ours):
                peer_is_short = is_short(theirs, ours)
        short, long = (peer, mine) if peer_is_short else (mine, peer)
        notes = {note.rank: note for note in (*others, mine, peer)}
        detail = f"Rank {long.rank} still has data, {outcome}\n{_positions(notes.values())}"
        if short.progress.was_empty:
            remedies = (*self.remedies, *(self.uneven_remedies if short.progress.batches else ()))
            return self._replace(remedies=remedies)._describe(
                short.rank, short.progress.epoch, detail
            )
        reporter = self._replace(causes=_UNEVEN_CAUSES, remedies=self.uneven_remedies)
        return reporter._describe(short.rank, short.progress.epoch, detail, "uneven shard")

    def uneven_evaluation(self, mine: Note, peer: Note, epoch: int) -> str:
        batches = mine.progress.evaluated
        detail = (
            f"Its evaluation at step {mine.progress.step} ended after {batches} batches. Rank "
            f"{peer.rank} still has data, and waits for it in batch {peer.progress.evaluated}."
        )
        causes = _UNEVEN_CAUSES[:2] if batches else STREAM_CAUSES
        reporter = self._replace(causes=causes, remedies=_EVALUATION_REMEDIES)
        fault = "uneven shard" if batches else "empty shard"
        return reporter._describe(mine.rank, epoch, detail, fault)

    def _describe(self, rank: int, epoch: int, detail: str, fault: str = "empty shard") -> str:
        where = f"on rank {rank} of {self.place[1]} in epoch {epoch}"
        return "\n".join(
            [
                f"{self.trainer}: {fault} {where}. {detail}",
                "Likely causes:",
                *(f"  - {cause}" for cause in self.causes),
                "Remedies:",
                *(f"  - {remedy}" for remedy in self.remedies),
                f"To switch this guard off, set {DISABLE}={self.patch_id}.",
            ]
        )


def warn(message: str, *, key: str) -> None:
    if is_strict():
        raise StrictEmptyShardError(message)
    warn_once(message, key=key)


@contextlib.contextmanager
def logged_if_strict() -> Iterator[None]:
    """For a warning in a thread, at exit or in a closing generator, where an exception is lost."""
    try:
        yield
    except ShimkitWarning as error:
        # The watchdog looks again and again, while the ranks' positions in the details move on.
        if (headline := str(error).partition(". ")[0]) not in _logged:
            _logged.add(headline)
            logging.getLogger("shimkit").error("%s", error)


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 2", or "ranks 0-5, 7"."""
    ordered = sorted(ranks)
    ranges = []
    for _, group in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in group)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(ranges) > _MOST_RANGES:
        ranges[_MOST_RANGES:] = [f"... ({len(ordered)} in all)"]
    return f"{'ranks' if len(ordered) > 1 else 'rank'} {', '.join(ranges)}"


def _positions(notes: Iterable[Note]) -> str:
    ranks_at: dict[str, list[int]] = {}
    for note in sorted(notes, key=lambda note: note.rank):
        progress = note.progress
        position = f"at step {progress.step}"
        if progress.ends:
            verb = "ran out" if progress.ran_out else "stopped"
            position += f"; last {verb} at step {progress.ends[-1].step}, in epoch {progress.epoch}"
        elif progress.was_empty:
            position += "; had no batch"
        else:
            position += "; had not run out"
        ranks_at.setdefault(position, []).append(note.rank)
    return "\n".join(f"  {name_ranks(ranks)}: {position}" for position, ranks in ranks_at.items())
