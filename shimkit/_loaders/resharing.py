"""Decides how an epoch goes on under another layout: shared out anew, left alone, or refused."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, cast

from shimkit._loaders import torchdata_state
from shimkit._loaders.exchange import from_all_ranks
from shimkit._loaders.formats import UNSTAMPED
from shimkit._loaders.old_readers import OldReader
from shimkit._loaders.order import Draws, only_epochs
from shimkit._loaders.passes import Fetch, Pass
from shimkit._loaders.position import (
    Entry,
    Layout,
    Place,
    Position,
    Sampling,
    StreamOrigin,
    TableOrigin,
    layout_for,
    layout_in,
    positions_in,
)
from shimkit._loaders.protocols import Batches, Loader, reads_a_stream, resumes_itself
from shimkit._loaders.sampling import is_same_data, sampling_of
from shimkit._loaders.shares import progress_of
from shimkit._loaders.sources import Source
from shimkit._loaders.splits import can_rebuild
from shimkit._loaders.stream_rest import StreamRest
from shimkit._loaders.table_rest import GENERATOR, IN_ORDER, TableRest, length_of_rest
from shimkit._loaders.tracker import track
from shimkit._streams.readers import streams_in

# What a trainer may put in each other's place, and what can be made again from its description.
_STOCK_SAMPLERS = (IN_ORDER, "RandomSampler")


def changes_for(loader: Loader, place: Place, entry: Entry) -> str:
    """Name what keeps the saved position from holding as it is, or return an empty string."""
    saved, main = layout_for(entry, place), positions_in(entry)[0]
    if resumes_itself(loader):
        return ""
    if entry["stamp"] == UNSTAMPED:  # Format 1 does not say.
        saved = saved._replace(split=place.layout.split)
    if not (reads_a_stream(loader) or main.state):  # Workers do not change the order of indices.
        saved = saved._replace(workers=place.layout.workers)
    earlier = "the layout had changed earlier in its epoch" if main.origin else ""
    return place.layout.changes_since(saved) or earlier


def needs_resharing(loader: Loader, place: Place, entry: Entry | None) -> bool:
    return bool(entry and entry["stamp"] != UNSTAMPED and changes_for(loader, place, entry))


class PendingRest(Source):
    """Holds a checkpoint of another layout, until the job says that it goes on with its data."""

    def __init__(self, loader: Loader, entry: Entry, patch_id: str) -> None:
        main, self.entry = positions_in(entry)[0], entry
        kept = Position(epoch=main.epoch, has_ended=main.has_ended, next_order=main.next_order)
        super().__init__(loader, kept._replace(extras={patch_id: True}), patch_id)

    def say_what_is_known(self) -> None:
        if self.position.has_ended:
            self.report.say_nothing_is_left(self.patch_id)


class _Resume(NamedTuple):
    loader: Loader
    place: Place
    entry: Entry
    patch_id: str
    needs_evidence: bool

    def refuse(self, reason: str) -> NoReturn:
        changes = changes_for(self.loader, self.place, self.entry) or "the accumulation has changed"
        raise ValueError(
            f"Since this checkpoint was saved, {changes}. The rest of its epoch cannot "
            f"be shared out anew: {reason}. Resume with the old settings, or from the end of an "
            f"epoch. To go on regardless, and repeat or lose rows of this epoch, set "
            f"SHIMKIT_DISABLE={self.patch_id}."
        )

    def leave_alone(self) -> None:
        report = track(self.loader).report
        if self.needs_evidence:
            report.say_data_differs(self.patch_id)
        else:
            report.say(self.patch_id, "as without shimkit, since the data is not as it was then")


def reshare(
    loader: Loader, place: Place, entry: Entry, patch_id: str, *, needs_evidence: bool = False
) -> Source | None:
    """Return the source of the next pass. None says that the job does not continue its data.

    With `needs_evidence`, the trainer would not skip by itself. All ranks must then call this.
    """
    positions = positions_in(entry)
    main = positions[0]
    own = next((each for each in positions if each.process == place.process), main)
    kept = Position(epoch=main.epoch, extras=own.extras | {patch_id: True})
    if main.has_ended or not (main.rows or main.origin):
        return Source(
            loader, kept._replace(has_ended=main.has_ended, next_order=main.next_order), patch_id
        )
    resume = _Resume(loader, place, entry, patch_id, needs_evidence)
    if needs_evidence and not from_all_ranks(is_same_data(main, loader))[0]:
        resume.leave_alone()
        return None
    layouts = {Layout(**each.layout or entry["layout"]) for each in positions}
    if len({(each.batch_size, each.workers * reads_a_stream(loader)) for each in layouts}) > 1:
        resume.refuse("its ranks had different batch sizes or workers")
    rest = (_stream_rest if reads_a_stream(loader) else _table_rest)(resume, positions, kept)
    changes = changes_for(loader, place, entry) or "the accumulation has changed"
    if rest:
        checked = ["the epoch's first batch"] * needs_evidence
        track(loader).report.say(patch_id, f"by sharing out the rest anew: {changes}", *checked)
    else:
        track(loader).report.say(patch_id, f"by the job's own means: {changes}")
    return rest


class _Refusal(Source):
    def __init__(self, loader: Loader, error: ValueError, patch_id: str) -> None:
        super().__init__(loader, Position(), patch_id)
        self._error = error

    def say_what_is_known(self) -> None:
        pass

    def fetch(self, this: Pass, upstream: Fetch, batches: Batches) -> Any:
        raise self._error


def reshare_on_load(loader: Loader, place: Place, entry: Entry, patch_id: str) -> Source | None:
    """A job may load only to evaluate, so a refusal waits until the loader is read."""
    try:
        return reshare(loader, place, entry, patch_id)
    except ValueError as error:
        if place.layout.split == "dispatch" and place.layout.ranks > 1:  # Only rank 0 would see it.
            raise
        return _Refusal(loader, error, patch_id)


def _table_rest(resume: _Resume, positions: list[Position], kept: Position) -> Source | None:
    loader, place, entry, patch_id, needs_evidence = resume
    main, saved, now = positions[0], layout_in(entry), sampling_of(loader, may_count=True)
    if not (main.sampling and now):
        return None
    if main.sampling["rows"] != now["rows"]:
        resume.leave_alone()
        return None
    is_shared = all(
        sampling["ranks"] == layout.readers
        for sampling, layout in ((main.sampling, saved), (now, place.layout))
    )
    if not is_shared and saved.ranks == place.layout.ranks:  # Each rank has an order of its own.
        own = [each for each in positions if each.rank == place.rank]
        main = own[0] if own else resume.refuse(_missing(place.rank))
    origin = _table_origin(main, saved, now)
    then, is_stock = origin["sampling"], origin["sampling"]["kind"] in _STOCK_SAMPLERS
    if not is_stock and main.state and torchdata_state.has_sampler_state(main.state):
        is_loadable = saved.workers == place.layout.workers
        return None if is_loadable else resume.refuse("the sampler keeps a state of its own")
    if not is_shared and saved.ranks != place.layout.ranks:
        if now["settings"].get("replacement"):
            return None
        resume.refuse("the ranks do not share one order out with a sampler that shimkit knows")
    theirs, ours = then["settings"], now["settings"]
    changed = [k for k in theirs.keys() & ours.keys() if theirs[k] != ours[k]]
    if any("seed" in name for name in changed):
        resume.leave_alone()
        return None
    rest = TableRest(loader, kept, origin, now, patch_id)
    if then["kind"] == "RandomSampler" and not {GENERATOR, "torch"} & origin["order"].keys():
        resume.refuse(_missing(0))
    if is_stock:
        return rest
    if needs_evidence and not (then["kind"] == now["kind"] and rest.begins_as_it_did()):
        resume.leave_alone()
        return None
    if then["kind"] != now["kind"] or (changed and then["kind"] != "LengthGroupedSampler"):
        resume.refuse(f"the order of its sampler ({then['kind']}) depends on what has changed")
    return rest


def batches_left(loader: Loader, entry: Entry) -> int | None:
    """Return the batches that the rest of a map-style dataset's saved epoch makes on this rank."""
    main = positions_in(entry)[0]
    now = None if reads_a_stream(loader) else sampling_of(loader, may_count=True)
    if not (main.sampling and now):
        return None
    return length_of_rest(loader, _table_origin(main, layout_in(entry), now))


def _table_origin(main: Position, saved: Layout, now: Sampling) -> TableOrigin:
    if main.origin:
        return cast(TableOrigin, main.origin)
    sampling, order = cast(Any, main.sampling), dict(main.order or {})
    sampling = sampling | {"length": sampling["length"] or now["length"]}
    if (generator := torchdata_state.sampler_generator_in(main.state)) is not None:
        order[GENERATOR] = generator
    done = main.rows // saved.batch_size * sampling["per_batch"]
    return TableOrigin(sampling=sampling, order=order, first_batch=main.first_batch, done=done)


def _missing(rank: int) -> str:
    return f"the checkpoint lacks the position of rank {rank}, which may lie on another node"


def _stream_rest(resume: _Resume, positions: list[Position], kept: Position) -> Source | None:
    loader, place, entry, patch_id, needs_evidence = resume
    saved, now, main = layout_in(entry), place.layout, positions[0]
    by_rank = {each.rank: each for each in reversed(positions)}
    if main.origin:
        old, history, position_of = _later_history(resume, by_rank)
    else:
        old, history, position_of = _first_history(resume, by_rank)
    has_state = bool(main.state and torchdata_state.has_stream_state(main.state))
    if not can_rebuild(loader.dataset, old, now):
        if (
            has_state
            or not OldReader(loader, now, now, place.rank, kept, patch_id).draws_new_data()
        ):
            resume.refuse("the dataset splits itself between the ranks, in a way of its own")
        resume.leave_alone()
        return None
    rest = StreamRest(loader, place, kept, old, history, position_of, patch_id)
    is_rebuilt = "nodes" in (old.split, now.split) and not (old.ranks == saved.ranks == now.ranks)
    if not (needs_evidence or (is_rebuilt and old.split != "rows")):
        return rest
    known = [
        n for n, each in rest.readers.items() if needs_evidence or each.first_batch is not None
    ]
    are_same = {number: rest.reader(number).begins_as_it_did() for number in known}
    ranks = from_all_ranks(are_same) if needs_evidence else [are_same]
    if needs_evidence and not any(ranks[0].values()):
        resume.leave_alone()
        return None
    wrong = [number for each in ranks for number, is_same in each.items() if not is_same]
    if wrong and (needs_evidence or not rest.reader(wrong[0]).draws_new_data()):
        resume.refuse(
            f"this job's stream does not give the rows that rank {wrong[0]} began with, so it "
            "depends on the rank in other ways than split_dataset_by_node, or has changed"
        )
    return rest


_History = tuple[Layout, list[Any], Callable[[int], Position]]


def _first_history(resume: _Resume, by_rank: dict[int, Position]) -> _History:
    old, main = layout_in(resume.entry), by_rank[min(by_rank)]
    # It may make up random data without end. Then it has not started over, unless we make it.
    is_unknown = resume.needs_evidence and not streams_in(resume.loader.dataset)
    is_unknown = is_unknown and not hasattr(resume.loader.dataset, "__len__")

    def position_of(reader: int) -> Position:
        own = by_rank.get(reader)
        if own is None and old.readers > 1 and old.split != "shards":
            resume.refuse(_missing(reader))
        # accelerate's shards follow from the stream, and a count of rows holds for every rank.
        own = own or main._replace(state=None, first_batch=None)
        order = only_epochs(own.order or {}) if is_unknown else own.order
        own = own._replace(order=order, next_order=None, extras={})
        if old.split == "rows":
            return own._replace(rows=own.rows * old.ranks, state=None)
        return own

    scale = old.slots // old.batch_size
    slots = [by_rank.get(reader, main).rows * scale for reader in range(old.readers)]
    if main.state and (epochs := torchdata_state.stream_epochs_in(main.state)):
        Draws(resume.loader).set_stream_epochs(epochs)
    return old, [progress_of(slots)], position_of


def _later_history(resume: _Resume, by_rank: dict[int, Position]) -> _History:
    saved = layout_in(resume.entry)
    origins = [
        cast(StreamOrigin, by_rank[rank].origin)
        if rank in by_rank
        else resume.refuse(_missing(rank))
        for rank in range(1 if saved.split == "dispatch" else saved.ranks)
    ]
    earliest: dict[str, dict[str, Any]] = {}
    for number, each in (item for origin in origins for item in origin["readers"].items()):
        if number not in earliest or each["rows"] < earliest[number]["rows"]:
            earliest[number] = each
    history = [*origins[0]["history"], progress_of([origin["slots"] for origin in origins])]
    return Layout(**origins[0]["layout"]), history, lambda n: Position(**earliest[str(n)])
