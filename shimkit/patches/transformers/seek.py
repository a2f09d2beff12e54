"""`Trainer` never saves the position of its stream, so a resume reads the whole epoch again.

Here each rank that reads saves a bookmark in the checkpoint's folder (`_loaders/seeking.py`). On a
resume, all ranks go to their bookmarks if each one proves right. Otherwise they all replay.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from shimkit._loaders.exchange import from_all_ranks
from shimkit._loaders.messages import is_first_process, log
from shimkit._loaders.order import Draws
from shimkit._loaders.position import layout_in, positions_in
from shimkit._loaders.prepared import MODULE, base_of, batches_per_step, is_dispatched
from shimkit._loaders.seeking import CHECKED_BATCHES, Bookmark, CannotSeekError, Seeker, obstacle
from shimkit._loaders.tracker import track
from shimkit._streams.side_table import SideTable
from shimkit.patches.transformers._adapter import TRAINER, Run, follow_runs, run_of
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "transformers-seek",
    topic="resume",
    symptom="The first step after a resume waits until every batch of the epoch so far has been "
    "read again, which can take hours.",
    cause="Trainer does not save the stream's state.",
    cure="Saves each rank's position in the checkpoint, and goes straight there. On several ranks, "
    "a resume adds one exchange in which they agree to do so.",
    window=Window("4.46.1", fault_is_older=True),
    opt_in=True,
    group="exact-resume",
    upstream="https://github.com/huggingface/transformers/issues/31441",
    needs=("accelerate", "torch"),
)

follow_runs(PATCH)


_seekers: SideTable[list[Seeker]] = SideTable(list)  # By the training loader, once it has begun.


def _file_of(run: Run) -> str:
    return f"shimkit_position_{run.place.process}.pt"


def _reads_here(run: Run) -> bool:
    return not (is_dispatched(run.loader) and run.place.process)


@PATCH.wraps(TRAINER, "Trainer._save_checkpoint")
def save_bookmark(
    upstream: Upstream, self: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
) -> Any:
    run = run_of(self)
    if (
        run
        and run.reads_a_stream
        and not self.args.save_only_model
        and (position := run.position())
    ):
        # Before the last batch, so that a pass is never empty: the dispatcher would crash.
        index = position.rows // run.place.layout.batch_size - batches_per_step(run.loader)
        saved: Bookmark | str | None = None
        try:
            if seekers := _seekers[run.loader]:
                saved = seekers[0].bookmark(position.epoch or 0, index)
            elif (
                run.checkpoint
            ):  # A save before the first batch passes on what is yet to be loaded.
                saved = _load_bookmark(run, index)
        except CannotSeekError as error:
            saved = str(error)
        if _reads_here(run):
            run.write(_file_of(run), position._replace(extras={PATCH.id: saved}), trial, PATCH.id)
    return upstream(self, model, trial, *args, **kwargs)


@PATCH.wraps(MODULE, "skip_first_batches", inside=("transformers-resume-epoch",))
def say_if_it_is_out_of_reach(upstream: Upstream, dataloader: Any, num_batches: int = 0) -> Any:
    run = run_of(dataloader)
    if run and run.checkpoint and run.reads_a_stream and base_of(dataloader) is dataloader:
        _say_why("accelerate has not prepared the training loader")
    return upstream(dataloader, num_batches)


@PATCH.wraps(MODULE, "DataLoaderShard.__iter__")
@PATCH.wraps(MODULE, "DataLoaderDispatcher.__iter__")
def read_with_bookmarks(upstream: Upstream, self: Any) -> Iterator[Any]:
    run = run_of(self)
    is_ours = run and run.reads_a_stream and not run.trainer.args.save_only_model
    if run and run.rest and not run.has_finished_an_epoch:  # Other loaders read that rest.
        is_ours = False
    return _batches(upstream, self, run) if run and is_ours else upstream(self)


def _batches(upstream: Upstream, loader: Any, run: Run) -> Iterator[Any]:
    if not (seekers := _seekers[run.loader]):
        steps = run.trainer.args.gradient_accumulation_steps + 2
        seekers.append(Seeker(reach=int(steps) * batches_per_step(loader)))

    def start_pass(start: Upstream) -> Iterator[Any]:
        if loader is run.resumed_loader and (rest := _seek(loader, run, seekers[0])):
            return rest
        if _reads_here(run) and not obstacle(base_of(loader)):
            return seekers[0].read(base_of(loader), loader.iteration, lasts=loader is run.loader)
        return start()  # type: ignore[no-any-return]

    # Upstream calls this by name, once, after it has set the epoch.
    with temporarily(base_of(loader), "__iter__", start_pass, once=True):
        yield from upstream(loader)


def _seek(loader: Any, run: Run, seeker: Seeker) -> Iterator[Any] | None:
    """Return the batches from the last one trained on, or None to leave it to upstream's replay."""
    base, done, group = base_of(loader), loader.skip_batches, batches_per_step(loader)
    # The dispatcher pads an epoch's last batch from the first that it sees.
    needs_first = is_dispatched(loader) and not loader._drop_last and loader.state.num_processes > 1
    start: Callable[[], Iterator[Any]] = lambda: iter(())  # noqa: E731
    first, why = [], None
    if _reads_here(run):
        try:
            if why := obstacle(base) or None:
                raise CannotSeekError(why)
            if (bookmark := _load_bookmark(run, (done - 1) * group)) is None:
                why = ""  # It is close to the start.
            else:
                with Draws(base).undone():
                    first = seeker.first_batches(base, group) if needs_first else []
                start = seeker.try_bookmark(base, bookmark, loader.iteration)
        except CannotSeekError as error:
            why = str(error)
    reasons = from_all_ranks(why) if run.trainer.args.world_size > 1 else [why]
    if reasons.count(None) < len(reasons):
        if said := [(rank, each) for rank, each in enumerate(reasons) if each]:
            _say_why("on rank {}, {}".format(*said[0]) if reasons[1:] else said[0][1])
        return None
    run.report().say(
        PATCH.id, "by seeking", f"the last {CHECKED_BATCHES} batches before that place"
    )
    track(base).resume(None)  # There is nothing left to replay.
    loader.skip_batches = 2 if needs_first else 1
    return chain(first, start())


def _load_bookmark(run: Run, index: int) -> Bookmark | None:
    try:
        entry = run.read(_file_of(run))
    except ValueError as error:
        raise CannotSeekError(f"{error} (was it saved without exact-resume?)") from error
    if changes := run.place.layout.changes_since(layout_in(entry)):
        raise CannotSeekError(changes)
    saved: Bookmark | str | None = positions_in(entry)[0].extras.get(PATCH.id)
    if isinstance(saved, str):
        raise CannotSeekError(saved)
    if saved and saved["index"] != index:
        raise CannotSeekError("the saved position is that of another batch")
    return saved


def _say_why(reason: str) -> None:
    if is_first_process():
        log(PATCH.id, f"exact-resume cannot go straight to the saved position: {reason}.")


@PATCH.reproducer
def count_the_rows_read_again() -> Seen:
    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.trainer_job import resume_trainer

    resumed = resume_trainer(rows=200, saved_at=44, steps=45)
    text = f"resumed at step 44, it first reads row {resumed.first_row_read}"
    is_far_in = resumed.first_row_read > 0
    return judge((resumed.rows, is_far_in), healthy=([44], True), faulty=not is_far_in, text=text)
