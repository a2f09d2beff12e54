"""`Trainer` takes `max_steps` for the length of an epoch when its stream has none.

So it resumes in epoch 0, and skips all the batches so far from that one epoch. Yet `epoch` in
`trainer_state.json` is the true epoch plus the batches done in it, over that made-up length. This
patch reads both back, corrects the skip, and adds the true epoch to the loop's count from then on.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from shimkit.patches.transformers._run import (
    ACCUMULATION,
    CALLBACKS,
    LOADERS,
    Run,
    follow_runs,
    read_json,
    run_of,
)
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "transformers-resume-epoch",
    topic="resume",
    symptom="Resuming a stream after its first epoch restarts the epoch, in the wrong order. "
    "Before 4.57 it stops training instead.",
    cause="Trainer takes max_steps for the length of an epoch, and its skip never crosses one.",
    cure="Reads the epoch and the batch in it from trainer_state.json, and goes on from there.",
    window=Window("4.46.1", fault_is_older=True),
    upstream="https://github.com/huggingface/transformers/issues/26413",
    needs=("accelerate", "torch"),
)

follow_runs(PATCH)


@dataclass
class _Offset:
    """How far the loop's own counts are from the truth."""

    epochs: int
    batches: int  # Counted too many, in the resumed epoch only.
    loop_epoch: int = 0
    has_read: bool = False


_offsets: WeakKeyDictionary[Run, _Offset] = WeakKeyDictionary()


def decode(epoch: float, step: int, max_steps: int, accumulation: int) -> tuple[int, int] | None:
    """Return the epoch and the batches done in it, unless `epoch` is not what `Trainer` writes."""
    length = max_steps * accumulation
    if epoch == 1 and step >= max_steps:  # A run that has finished within its first epoch.
        return 0, length
    whole = math.floor(epoch)
    batches = (epoch - whole) * length
    # The sum was rounded to the precision of `epoch`.
    is_a_count = abs(batches - round(batches)) <= min(0.25, 4 * math.ulp(epoch) * length)
    return (whole, round(batches)) if is_a_count and round(batches) > 0 else None


@PATCH.wraps(LOADERS, "skip_first_batches", outside=("transformers-replay", "transformers-seek"))
def skip_within_the_epoch(upstream: Upstream, dataloader: Any, num_batches: int = 0) -> Any:
    run = run_of(dataloader)
    place = run and _saved_place(run)
    # With any other count, a subclass has its own idea of the position.
    if not (run and place and num_batches == _batches_so_far(run.trainer)):
        return upstream(dataloader, num_batches)
    epoch, batches = place
    _offsets[run] = _Offset(epoch, num_batches - batches)
    run.resumed_loader = upstream(dataloader, batches)
    return run.resumed_loader


def _batches_so_far(trainer: Any) -> int:
    return int(trainer.state.global_step * trainer.args.gradient_accumulation_steps)


def _saved_place(run: Run) -> tuple[int, int] | None:
    saved = read_json(run.checkpoint, "trainer_state.json")
    if not (saved.get("epoch") and run.reads_a_stream()) or run.has_length():
        return None
    accumulation = run.saved_layout().get(ACCUMULATION) or run.layout()[ACCUMULATION] or 1
    return decode(saved["epoch"], saved["global_step"], saved["max_steps"], accumulation)


def _offset_of(part: Any) -> _Offset | None:
    run = run_of(part)
    return _offsets.get(run) if run else None


@PATCH.wraps(LOADERS, "DataLoaderShard.__iter__", outside=("transformers-seek",))
@PATCH.wraps(LOADERS, "DataLoaderDispatcher.__iter__", outside=("transformers-seek",))
def read_the_true_epoch(upstream: Upstream, self: Any) -> Iterator[Any]:
    if offset := _offset_of(self):
        self.set_epoch(offset.epochs + offset.loop_epoch)
    return upstream(self)  # type: ignore[no-any-return]


@PATCH.wraps(CALLBACKS, "CallbackHandler.on_step_begin")
def note_batch(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    if offset := _offset_of(self):
        offset.has_read = True
    return upstream(self, *args, **kwargs)


@PATCH.wraps(CALLBACKS, "CallbackHandler.on_step_end")
def report_the_true_epoch(
    upstream: Upstream, self: Any, args: Any, state: Any, *a: Any, **k: Any
) -> Any:
    if offset := _offset_of(self):
        length = args.max_steps * args.gradient_accumulation_steps
        batches = round((state.epoch - offset.loop_epoch) * length) - offset.batches
        state.epoch = offset.epochs + offset.loop_epoch + batches / length
    return upstream(self, args, state, *a, **k)


@PATCH.wraps(CALLBACKS, "CallbackHandler.on_epoch_end", outside=("transformers-empty-shard",))
def go_on_to_the_next_epoch(
    upstream: Upstream, self: Any, args: Any, state: Any, control: Any, **kwargs: Any
) -> Any:
    run = run_of(self)
    if run and (offset := _offsets.get(run)):
        was_saved_at_its_end = not (offset.loop_epoch or offset.has_read)
        offset.loop_epoch, offset.batches = offset.loop_epoch + 1, 0
        if was_saved_at_its_end:
            # Older releases take this for the end of the data, and wait for a batch to load this.
            control.should_training_stop = False
            run.trainer._load_rng_state(run.checkpoint)
            if args.save_strategy == "epoch":  # The epoch's evaluation and save have happened.
                return control
    return upstream(self, args, state, control, **kwargs)


@PATCH.wraps(CALLBACKS, "CallbackHandler.on_train_begin")
def start_afresh(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    if run := run_of(self):
        _offsets.pop(run, None)  # auto_find_batch_size starts the loop again.
        if place := _saved_place(run):  # max_steps may be new, and a save may come at once.
            run.trainer.state.epoch = place[0] + place[1] / run.batches_per_epoch()
    return upstream(self, *args, **kwargs)


@PATCH.reproducer
def resume_in_the_second_epoch() -> Seen:
    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.trainer_job import resume_trainer

    rows = resume_trainer(rows=10, saved_at=15, steps=17).rows
    text = f"10 rows, resumed at step 15: trains on rows {rows}"
    return judge(rows, healthy=[5, 6], faulty=rows in ([0, 1], []), text=text)
