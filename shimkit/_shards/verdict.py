"""What two ranks' notes prove. Nothing here looks at a clock, a store or a group.

A job cannot finish if the collective that one rank is about to issue pairs with one that a peer
issued in another phase of its loop, or of another kind: a checkpoint's barrier against a gradient
sync, say. The guards raise when they see that, and also see that the two ranks' shards differ.
`mine` is always this rank's note from just before that collective.
"""

from shimkit._shards.notes import ANY_KIND, Note, PassEnd, Phase, Progress, Span, Wait

# So many empty passes in a row are a spin. A stream that is dealt anew recovers long before.
SPIN_PASSES = 100

TRAINING = frozenset({Phase.FETCH, Phase.STEP, Phase.BACKWARD})


def has_drifted(short: Progress, long: Progress) -> bool:
    """Say whether `short` ended a pass at a step that `long` went beyond, in no later pass."""
    return any(theirs.step > ours.step for ours, theirs in _ends_to_compare(short, long))


def has_fewer_batches(short: Progress, long: Progress) -> bool:
    """Like `has_drifted`, but also for a difference inside one accumulated step."""
    return any(
        theirs.step > ours.step or theirs.batches > ours.batches
        for ours, theirs in _ends_to_compare(short, long)
    )


def is_left_mid_pass(short: Progress, long: Progress) -> bool:
    was_empty = short.was_empty and not short.open_passes and has_more_batches(short, long)
    has_ended = was_empty or short.passes > long.passes
    return has_drifted(short, long) or (has_ended and long.batches > short.batches)


def _ends_to_compare(short: Progress, long: Progress) -> list[tuple[PassEnd, PassEnd]]:
    reached = (*long.ends, PassEnd(long.passes, long.step, long.batches))
    return [(end, other) for end in short.ends for other in reached if other.number <= end.number]


def has_more_batches(mine: Progress, peer: Progress) -> bool:
    """Say whether a hand-written loop's `peer` holds a batch that this rank's last pass lacked."""
    return peer.open_passes > 0 and peer.fetched > mine.length


def stranded_in(mine: Note, peer: Note, wait: Wait) -> Span | None:
    """Return the span in which `peer` waits for this rank in vain."""
    for group in _groups_to_compare(mine, peer, wait):
        for span in peer.spans:
            pairs = span.start.get(group, 0) <= mine.counts[group] < span.end.get(group, 0)
            is_elsewhere = (
                pairs and span.phase in wait.stranded_in and not _is_past(span, mine, peer)
            )
            if is_elsewhere and _shards_differ(mine.progress, peer.progress, span.phase):
                return span
    return None


def _is_past(span: Span, mine: Note, peer: Note) -> bool:
    """Gloo also counts `send`, so its counts may point at a span that both have left."""
    ours = mine.progress
    if span.phase is Phase.EVALUATION_STEP and mine.spans[-1].phase is Phase.EVALUATION:
        return span.batches <= ours.batches and peer.progress.evaluated <= ours.evaluated
    return span.step < ours.step and span.batches < ours.batches + (span.phase is Phase.STEP)


def is_in_other_call(mine: Note, peer: Note, wait: Wait) -> bool:
    """For a hand-written loop's forward pass, which may gather weights or broadcast buffers.

    Both counts must agree: Gloo's own includes `send`, and ours leaves out what C++ issues.
    """
    start, end, _ = peer.calls
    return has_more_batches(mine.progress, peer.progress) and any(
        peer.counts[group] > mine.counts[group]
        and start.get(group, 0) <= mine.calls.end.get(group, 0) < end.get(group, 0)
        and not (group == wait.place and has_called(peer, wait.kind))
        for group in _groups_to_compare(mine, peer, wait)
    )


def has_called(peer: Note, kind: str) -> bool:
    return kind in peer.calls.kinds or ANY_KIND in peer.calls.kinds


def _groups_to_compare(mine: Note, peer: Note, wait: Wait) -> list[str]:
    if wait.kind and wait.place not in peer.counts:
        return []  # This wait can end without the peer.
    if wait.kind and peer.counts[wait.place] > mine.counts[wait.place]:
        return [wait.place]
    return [group for group in mine.counts if group in peer.counts]


def _shards_differ(mine: Progress, peer: Progress, phase: Phase) -> bool:
    """Even shards never raise, as ranks may meet from different hooks."""
    if phase is Phase.BACKWARD:
        return peer.batches > mine.batches
    if phase is Phase.EVALUATION_STEP and peer.evaluated > mine.evaluated:
        return True
    if phase is Phase.FETCH and peer.passes < mine.passes:
        peer = peer._replace(batches=peer.batches + 1)
    only_one_ran_out = mine.passes == peer.passes and mine.ran_out != peer.ran_out
    return has_fewer_batches(mine, peer) or has_fewer_batches(peer, mine) or only_one_ran_out


def is_ahead(mine: Note, peer: Note) -> bool:
    """Say whether `peer` has issued a collective that this rank has yet to join."""
    return any(count > mine.counts.get(group, count) for group, count in peer.counts.items())


def has_arrived(mine: Note, peer: Note, wait: Wait) -> bool:
    """Say whether this rank's wait for `peer` is over.

    In a valid job, a peer posts the note that ends it before it would itself wait for this rank.
    A group's first rank leads: it reads all notes, and the others wait until it has gone on.
    """
    place = wait.place
    if peer.waiting_at == place:
        return peer.rank > mine.rank
    visits = zip(mine.visits[place], peer.visits.get(place, ()), strict=False)
    if any(now == then and theirs >= ours for (now, ours), (then, theirs) in visits):
        return True
    if not wait.kind:
        return is_ahead(mine, peer) or bool(peer.waiting_at)
    return (
        peer.counts.get(place, 0) > mine.counts[place]
        or peer.calls.end.get(place, 0) > mine.calls.end.get(place, 0)
        or 0 in (peer.calls.kinds.get(wait.kind), peer.calls.kinds.get(ANY_KIND))
        or _has_begun_next_epoch(mine.progress, peer)
    )


def _has_begun_next_epoch(mine: Progress, peer: Note) -> bool:
    """Its shard was as long as this rank's, so a hook of its step may well meet this collective."""
    return (
        peer.spans[-1].phase is Phase.STEP
        and peer.progress.ends[-1:] == mine.ends[-1:] != ()
        and mine.batches == mine.ends[-1].batches < peer.progress.batches
    )
