"""`Trainer` never saves the position of its stream, so a resume reads the whole epoch again.

Here each rank that reads saves a bookmark in the checkpoint's folder (`_streams/seeking.py`). On a
resume, all ranks go to their bookmarks if each one proves right. Otherwise they all replay.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from shimkit._streams.loader_state import FORMAT, differences, notify
from shimkit._streams.random_state import keeping_torch_generator
from shimkit._streams.seeking import (
    CHECKED_BATCHES,
    Bookmark,
    CannotSeekError,
    SeekableReader,
    obstacle,
)
from shimkit.patches.transformers._run import LOADERS, TRAINER, Run, follow_runs, run_of
from shimkit.patching import Patch, Seen, Upstream, Window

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
    needs=("accelerate", "torch", "torchdata"),
)

follow_runs(PATCH)


@dataclass
class _Reading:
    """One training loader. Its steps are made of `group` batches of the loader underneath."""

    loader: Any
    group: int
    reads_here: bool  # When batches are dispatched, only rank 0 reads.
    obstacle: str
    reader: SeekableReader
    epoch: int = 0


_readings: WeakKeyDictionary[Run, _Reading] = WeakKeyDictionary()


def _reading_of(run: Run) -> _Reading:
    loader, args = run.loader, run.trainer.args
    if run not in _readings or _readings[run].loader is not loader:
        is_dispatched = hasattr(loader, "slice_fn")
        shares_out = is_dispatched and not (
            loader.split_batches or getattr(loader, "submesh_tp", 0)
        )
        group = loader.state.num_processes if shares_out else 1
        reach = (args.gradient_accumulation_steps + 2) * group
        reads_here = not is_dispatched or loader.state.process_index == 0
        base = loader.base_dataloader
        why = obstacle(base) if reads_here else ""
        _readings[run] = _Reading(loader, group, reads_here, why, SeekableReader(base, reach))
    return _readings[run]


def _file_in(folder: str, run: Run) -> str:
    return os.path.join(folder, f"shimkit_position_{run.trainer.args.process_index}.pt")


@PATCH.wraps(TRAINER, "Trainer._save_checkpoint")
def save_bookmark(
    upstream: Upstream, self: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
) -> Any:
    import torch

    run = run_of(self)
    if run and (reading := _readings.get(run)):
        done = round((self.state.epoch - reading.epoch) * run.batches_per_epoch())
        # Before the last batch, so that a pass is never empty: the dispatcher would crash.
        index = (done - 1) * reading.group
        if bookmark := reading.reader.bookmark(reading.epoch, index):
            place = {"format": FORMAT, "layout": run.layout(), "epoch": reading.epoch}
            content = place | {"index": index, "bookmark": bookmark}
            torch.save(content, _file_in(run.new_checkpoint_folder(trial), run))
    elif run and run.checkpoint and run.reads_a_stream():
        _hand_on(run, run.checkpoint, run.new_checkpoint_folder(trial))
    return upstream(self, model, trial, *args, **kwargs)


def _hand_on(run: Run, loaded: str, folder: str) -> None:
    """A save before the first batch has to pass on what `Trainer` has not loaded yet."""
    if hasattr(run.loader, "base_dataloader"):
        run.trainer._load_rng_state(loaded)
        with contextlib.suppress(FileNotFoundError, shutil.SameFileError):
            shutil.copyfile(_file_in(loaded, run), _file_in(folder, run))


@PATCH.wraps(LOADERS, "skip_first_batches")
def note_resumed_loader(upstream: Upstream, dataloader: Any, num_batches: int = 0) -> Any:
    rest = upstream(dataloader, num_batches)
    run = run_of(dataloader)
    if run and run.checkpoint and run.reads_a_stream():
        run.resumed_loader = rest
        if not hasattr(dataloader, "base_dataloader"):
            _say_why(num_batches, "accelerate has not prepared the training loader")
    return rest


@PATCH.wraps(LOADERS, "DataLoaderShard.__iter__")
@PATCH.wraps(LOADERS, "DataLoaderDispatcher.__iter__")
def read_with_bookmarks(upstream: Upstream, self: Any) -> Iterator[Any]:
    run = run_of(self)
    is_ours = run and run.reads_a_stream()
    return _batches(upstream, self, run) if run and is_ours else upstream(self)


def _batches(upstream: Upstream, loader: Any, run: Run) -> Iterator[Any]:
    base = loader.base_dataloader
    # Upstream calls this by name, once, after it has set the epoch.
    vars(base)["__iter__"] = lambda: _start_pass(loader, run)
    try:
        yield from upstream(loader)
    finally:
        vars(base).pop("__iter__", None)


def _start_pass(loader: Any, run: Run) -> Iterator[Any]:
    base, reading = loader.base_dataloader, _reading_of(run)
    del vars(base)["__iter__"]
    reading.epoch = loader.iteration
    if loader is run.resumed_loader and (rest := _seek(loader, run, reading)):
        return rest

    def start() -> Iterator[Any]:
        is_recorded = reading.reads_here and not reading.obstacle
        return reading.reader.read(reading.epoch) if is_recorded else iter(base)

    if not (run.checkpoint and base.persistent_workers):
        return start()
    with keeping_torch_generator():  # The uninterrupted job drew its workers' seed in epoch 0.
        return start()


def _seek(loader: Any, run: Run, reading: _Reading) -> Iterator[Any] | None:
    """Return the batches from the last one trained on, or None to leave it to upstream's replay."""
    from accelerate.utils import gather_object

    done = loader.skip_batches
    if (done - 1) * reading.group < CHECKED_BATCHES:
        return None
    # The dispatcher pads an epoch's last batch from the first that it sees.
    needs_first = hasattr(loader, "slice_fn") and not loader._drop_last
    needs_first = needs_first and loader.state.num_processes > 1
    start: Callable[[], Iterator[Any]] = loader.base_dataloader.__iter__
    first, why = [], reading.obstacle
    if reading.reads_here and not why:
        try:
            index = (done - 1) * reading.group
            bookmark = _load_bookmark(run, reading.epoch, index)
            first = reading.reader.first_batches(reading.group) if needs_first else []
            start = reading.reader.try_bookmark(bookmark, reading.epoch, index)
        except CannotSeekError as error:
            why = str(error)
    reasons = gather_object([why])
    if any(reasons):
        rank = next(rank for rank, reason in enumerate(reasons) if reason)
        if run.trainer.is_world_process_zero():
            _say_why(done, f"on rank {rank}, {reasons[rank]}" if reasons[1:] else why)
        return None
    loader.skip_batches = 2 if needs_first else 1
    with keeping_torch_generator():
        return chain(first, start())


def _load_bookmark(run: Run, epoch: int, index: int) -> Bookmark:
    import torch

    if changes := differences(run.saved_layout(), run.layout()):
        raise CannotSeekError(changes)
    path = _file_in(run.checkpoint or "", run)
    if not os.path.exists(path):
        raise CannotSeekError(f"{path} is missing (was it saved without exact-resume?)")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        version, place = saved["format"], (saved.get("epoch"), saved.get("index"))
    except Exception as error:
        kind = type(error).__name__
        raise CannotSeekError(
            f"{path} is damaged, or holds more than plain data ({kind})"
        ) from error
    if version != FORMAT:
        raise CannotSeekError(f"{path} has format {version!r}, which needs a newer shimkit")
    if changes := differences(saved["layout"], run.layout()):
        raise CannotSeekError(changes)
    if place != (epoch, index):
        raise CannotSeekError(f"{path} is from another step")
    bookmark: Bookmark = saved["bookmark"]
    return bookmark


def _say_why(batches: int, reason: str) -> None:
    notify(
        f"exact-resume cannot go straight to the saved position: {reason}. Trainer will read and "
        f"discard {batches} batches instead."
    )


@PATCH.reproducer
def count_the_rows_read_again() -> Seen:
    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.trainer_job import resume_trainer

    resumed = resume_trainer(rows=200, saved_at=44, steps=45)
    text = f"resumed at step 44, it first reads row {resumed.first_row_read}"
    is_far_in = resumed.first_row_read > 0
    return judge((resumed.rows, is_far_in), healthy=([44], True), faulty=not is_far_in, text=text)
