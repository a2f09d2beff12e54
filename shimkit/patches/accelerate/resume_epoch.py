"""A prepared loader hands a loaded state on, and takes no notice of it itself."""

import logging
from collections.abc import Iterator
from typing import Any

from shimkit._streams.loader_passes import NO_PEEK, follow_resumed_passes, resume_from, streams_in
from shimkit._streams.loader_state import FINISHED, Position, is_loader_state, stream_epoch_in
from shimkit.patches.accelerate._loaders import MODULE, is_dispatched, is_stateful, progress_of
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "accelerate-resume-epoch",
    topic="resume",
    symptom="A stateful loader that was saved after its first epoch, or straight after a load, "
    "starts over.",
    cause="Loading leaves the loader in epoch 0, where datasets ignores the state, and leaves the "
    "state that it reports as it was.",
    cure="Goes on in the state's epoch, reports the loaded state, and makes later epochs whole.",
    window=Window("1.0.0", fault_is_older=True),
    needs=("datasets", "torch", "torchdata"),
)

follow_resumed_passes(PATCH)


@PATCH.wraps(MODULE, "DataLoaderAdapter.load_state_dict", inside=("accelerate-resume-ranks",))
def take_over_the_state(upstream: Upstream, self: Any, state_dict: Any) -> None:
    upstream(self, state_dict)
    if not (is_stateful(self) and is_loader_state(state_dict)):
        return
    self.dl_state_dict = dict(state_dict)
    progress = progress_of(self)
    if not progress.epoch_is_from_checkpoint:
        progress.epoch, progress.padding = stream_epoch_in(state_dict), None
        progress.has_left_pass = False
    if progress.epoch is not None:
        epoch = progress.epoch + state_dict[FINISHED]
        self.iteration = epoch if progress.has_read else max(epoch, self.iteration)
    resume_from(self.base_dataloader, Position(state=state_dict, skip=0), peek=_peek(self))


def _peek(loader: Any) -> int:
    """Return the batches that this rank reads to deliver one: that step's, and the next one's."""
    if not is_dispatched(loader):
        return 2
    return 2 * int(loader.state.num_processes) if loader.state.process_index == 0 else NO_PEEK


@PATCH.wraps(
    MODULE,
    "DataLoaderShard.__iter__",
    outside=("accelerate-empty-shard", "accelerate-resume-ranks"),
)
@PATCH.wraps(
    MODULE,
    "DataLoaderDispatcher.__iter__",
    outside=("accelerate-empty-shard", "accelerate-resume-ranks"),
)
def finish_the_saved_epoch(upstream: Upstream, self: Any) -> Iterator[Any]:
    return _batches(upstream, self) if is_stateful(self) else upstream(self)


def _batches(upstream: Upstream, loader: Any) -> Iterator[Any]:
    if _has_nothing_left(loader):
        logging.getLogger("shimkit").warning(
            "the loaded state is from the end of epoch %d, so this pass is empty. To read that "
            "epoch again, do not load the loader's state, or set SHIMKIT_DISABLE=%s.",
            loader.iteration,
            PATCH.id,
        )
        loader.iteration += 1
        return
    progress = progress_of(loader)
    progress.epoch, progress.has_read, progress.has_left_pass = loader.iteration, True, False
    yield from upstream(loader)
    progress.has_left_pass = True


def _has_nothing_left(loader: Any) -> bool:
    """Say whether the loop re-enters the saved epoch, after a save at that epoch's end."""
    progress, loaded = progress_of(loader), loader.base_dataloader.next_iter_state
    # Behind a dispatcher, only rank 0's state tells the epoch, and the ranks must not disagree.
    all_know = progress.epoch_is_from_checkpoint or not is_dispatched(loader)
    if not (loaded and loaded.get(FINISHED) and all_know and loader.iteration == progress.epoch):
        return False
    # A save from after the loop may be for a warm start, so do as upstream: only a stream is empty.
    return not progress.has_left_pass or bool(streams_in(loader.dataset))


@PATCH.reproducer
def resume_in_the_second_epoch() -> Seen:
    from shimkit._rigs.accelerate_job import rows_after_resume
    from shimkit._rigs.reproducing import judge

    row = rows_after_resume(saved_at=15, rows=24)[0][0]
    text = f"12 steps an epoch, resumed at step 15: goes on at row {row}"
    return judge(row, healthy=6, faulty=row == 0, text=text)
