"""Picks the position that a rank goes on from, and says what is wrong with a second best."""

from shimkit._loaders import torchdata_state
from shimkit._loaders.messages import NO_POSITION, Report, describe_progress, log, warn_of_rows
from shimkit._loaders.order import samplers_of
from shimkit._loaders.position import Entry, Place, Position, layout_for, layout_in, positions_in
from shimkit._loaders.protocols import Loader, reads_a_stream
from shimkit._loaders.resharing import changes_for
from shimkit._loaders.sampling import sampling_of
from shimkit._loaders.tracker import track
from shimkit._streams.pipeline import State
from shimkit._streams.readers import streams_in


def upstreams_position(state: State, batch_size: int) -> Position:
    """Return what a stateful loader's own state amounts to."""
    rows = torchdata_state.batches_in(state) * batch_size
    return Position(rows=rows, has_ended=state[torchdata_state.FINISHED], state=state)


def could_be_from(state: State, loader: Loader, entry: Entry | None) -> bool:
    """Say whether a stateful loader can take a state. A job's next stage may bring other data."""
    if reads_a_stream(loader) or torchdata_state.is_of_a_stream(state):
        return reads_a_stream(loader) and torchdata_state.is_of_a_stream(state)
    if not (now := sampling_of(loader)):
        return True
    if then := entry and positions_in(entry)[0].sampling:
        return (then["kind"], then["rows"]) == (now["kind"], now["rows"])
    kinds = map(type, samplers_of(loader))
    is_stateless = all(
        k.__module__.startswith("torch.") or k.__name__ == "BatchSampler" for k in kinds
    )
    if is_stateless and torchdata_state.has_sampler_state(state):
        return False
    return now["length"] is None or torchdata_state.batches_in(state) <= len(loader)


def open_report(
    loader: Loader, place: Place, entry: Entry | None, state: State | None, *, is_first: bool
) -> None:
    """Have this resume reported. A job's further loaders only speak if saved in mid-pass."""
    layout, main = place.layout, None
    if entry:
        layout, main = layout_in(entry), positions_in(entry)[0]
    elif state:
        main = upstreams_position(state, layout.batch_size)
    if is_first or (main and (main.rows or main.origin) and not main.has_ended):
        track(loader).report = Report(
            describe_progress(loader, main, layout) if main else NO_POSITION,
            is_same_layout=bool(entry and not changes_for(loader, place, entry)),
        )


def choose_position(
    loader: Loader,
    place: Place,
    entry: Entry | None,
    state: State | None,
    patch_id: str,
    *,
    is_own_state: bool = False,
) -> Position | None:
    """Return None to leave a plain loader alone.

    `state` is what upstream saved of a stateful loader: rank 0's, unless `is_own_state`.
    """
    layout = place.layout
    upstreams = upstreams_position(state, layout.batch_size) if state else None
    saved = layout_for(entry, place) if entry else layout
    if state:
        saved = saved._replace(workers=torchdata_state.workers_in(state))
    positions = positions_in(entry) if entry else []
    main = positions[0] if positions else upstreams
    is_mid_pass = any(each and each.rows and not each.has_ended for each in (main, upstreams))
    changes = changes_for(loader, place, entry) if entry else layout.changes_since(saved)
    if changes and (is_mid_pass or (state and saved.workers != layout.workers)):
        warn_of_rows(
            patch_id,
            f"Since this checkpoint was saved, {changes}. The loader's position is not carried "
            "over: rows may be repeated or lost, or torchdata may refuse the state. Resume with "
            "the old settings to go on exactly.",
        )
    if saved.ranks != layout.ranks or (changes and not (main and main.state)):
        return upstreams
    if readers := [each for each in positions if each.rank == place.rank]:
        # Peers in a model-parallel group share a reader, and each has its own extras.
        own = next((each for each in readers if each.process == place.process), readers[0])
        return readers[0]._replace(process=own.process, extras=own.extras)
    if main is None:
        return None
    is_anothers = layout.readers > 1 and not is_own_state
    if is_anothers and is_mid_pass and not changes:
        return _from_another_rank(loader, place, main, patch_id, is_ours=bool(entry))
    return main


def _from_another_rank(
    loader: Loader, place: Place, main: Position, patch_id: str, *, is_ours: bool
) -> Position:
    """A count of rows holds for every rank. A place in a stream does not."""
    if not (main.state and torchdata_state.has_stream_state(main.state)):
        return main
    # Another kind of dataset may carry its state from one pass into the next.
    if is_ours and (main.epoch == 0 or streams_in(loader.dataset) == [loader.dataset]):
        log(
            patch_id,
            f"This checkpoint lacks the position of rank {place.rank}, which now replays "
            f"{main.rows} rows. If every rank saves, a resume goes straight there.",
        )
        return main._replace(state=None, rows_since_state=main.rows)
    warn_of_rows(
        patch_id,
        f"This checkpoint holds one rank's position in the stream, and rank {place.rank} may not "
        "be that rank. Unless all shards are alike, it will repeat or lose rows in this epoch.",
        on_all_ranks=not is_ours,
    )
    return main
