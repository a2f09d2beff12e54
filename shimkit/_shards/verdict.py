"""What two ranks' notes prove. Nothing here looks at a clock, a store or a group.

A job cannot finish if the collective that one rank is about to issue pairs with one that a peer
issued in another phase of its loop: a checkpoint's barrier against a gradient sync, say. The guards
raise when they see that, and also see that the two ranks' shards differ.
"""

from shimkit._shards.notes import Note, PassEnd, Phase, Progress, Span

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
    return has_drifted(short, long) or (short.passes > long.passes and long.batches > short.batches)


def _ends_to_compare(short: Progress, long: Progress) -> list[tuple[PassEnd, PassEnd]]:
    reached = (*long.ends, PassEnd(long.passes, long.step, long.batches))
    return [(end, other) for end in short.ends for other in reached if other.number <= end.number]


def stranded_in(mine: Note, peer: Note, phases: frozenset[Phase]) -> Span | None:
    """Return the span, of one of `phases`, in which `peer` waits for this rank in vain.

    `mine` is this rank as it is about to wait for `peer` at `mine.wait`, which is not yet counted.
    """
    waiting_on = mine.wait.group
    if waiting_on and waiting_on not in peer.counts:
        return None  # This wait can end without the peer.
    has_joined = bool(waiting_on) and peer.counts[waiting_on] > mine.counts[waiting_on]
    groups = [waiting_on] if has_joined else mine.counts.keys() & peer.counts.keys()
    for span in peer.spans:
        if span.phase in phases and _shards_differ(mine.progress, peer.progress, span.phase):
            for group in groups:
                if span.start.get(group, 0) <= mine.counts[group] < span.end.get(group, 0):
                    return span
    return None


def misses_barrier(mine: Note, peer: Note) -> bool:
    """For a hand-written loop's forward pass: no rank gets past a barrier before all are in it."""
    ours, theirs, group = mine.progress, peer.progress, mine.wait.group
    is_further = (theirs.step, theirs.has_new_batch) > (ours.step, False)
    return (
        mine.wait.operation == "barrier" != peer.wait.operation
        and peer.counts.get(group, 0) > mine.counts[group]
        and theirs.is_in_pass
        and is_further
        and (ours.step > 0 or ours.was_empty)  # Or the loop's steps may be unknown to us.
    )


def _shards_differ(mine: Progress, peer: Progress, phase: Phase) -> bool:
    """Even shards never raise: ranks may meet from different hooks, and Gloo also counts `send`."""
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


def has_arrived(mine: Note, peer: Note, *, peer_leads: bool) -> bool:
    """Say whether this rank's wait for `peer` is over.

    A group's first rank leads: it reads all notes, and the others wait until it has gone on.
    """
    ours, theirs = mine.wait, peer.wait
    if (theirs.group, theirs.place) == (ours.group, ours.place) and not theirs.is_over:
        return not peer_leads
    if ours.group:
        return peer.counts.get(ours.group, 0) > mine.counts[ours.group]
    return theirs.place == ours.place or not theirs.is_over or is_ahead(mine, peer)
