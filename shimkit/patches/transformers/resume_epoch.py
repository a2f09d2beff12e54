"""`Trainer` takes `max_steps` for the length of an epoch when its stream has none.

So it resumes in epoch 0, and skips all the batches so far from that one epoch. This patch tells it
the true epoch, and the batches that hold the rows consumed in it. For a checkpoint from without
shimkit, both follow from `epoch` in `trainer_state.json`.
"""

import math
from typing import Any

from shimkit._loaders.position import layout_in, positions_in
from shimkit._loaders.prepared import MODULE
from shimkit.patches.transformers._adapter import (
    CALLBACKS,
    TRAINER,
    Divided,
    Run,
    decode,
    follow_runs,
    run_of,
)
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "transformers-resume-epoch",
    topic="resume",
    symptom="Resuming a stream after its first epoch restarts the epoch, in the wrong order. "
    "Before 4.57 it stops training instead.",
    cause="Trainer takes max_steps for the length of an epoch, and its skip never crosses one.",
    cure="Goes on in the saved epoch, after the rows that were consumed in it.",
    window=Window("4.46.1", fault_is_older=True),
    upstream="https://github.com/huggingface/transformers/issues/26413",
    needs=("accelerate", "torch"),
)

follow_runs(PATCH)


def _saved_place(run: Run) -> tuple[int, int] | None:
    """Return the epoch, and the batches of this job that the saved one had consumed in it."""
    args, saved = run.trainer.args, run.saved_state
    if args.ignore_data_skip or not (saved.get("epoch") and run.reads_a_stream) or run.has_length:
        return None
    if saved["global_step"] >= args.max_steps or run.is_recounted:
        return None
    if entry := run.saved_entry:
        position, then, now = positions_in(entry)[0], layout_in(entry), run.place.layout
        rows = position.rows * (1 if then.split == "dispatch" else then.ranks)
        per_batch = run.rows_per_batch * (1 if now.split == "dispatch" else now.ranks)
        return position.epoch or 0, rows // per_batch
    length = saved["max_steps"] * args.gradient_accumulation_steps
    place = decode(saved["epoch"], length, saved["global_step"] >= saved["max_steps"])
    return place if place and place[1] else None


@PATCH.wraps(TRAINER, "Trainer._load_callback_state")
def start_in_the_saved_epoch(upstream: Upstream, self: Any) -> Any:
    """The loop has just loaded its state, and works out next where it is."""
    if (run := run_of(self)) and (place := _saved_place(run)):
        accumulation, step = self.args.gradient_accumulation_steps, self.state.global_step
        epoch, steps = place[0], min(math.ceil(place[1] / accumulation), step)
        run.uncounted = epoch, steps * accumulation - place[1]
        # max_steps may be new, and a save may come at once.
        self.state.epoch = epoch + steps * accumulation / run.batches_per_epoch()
        self.state.global_step = Divided(step, epoch, steps)
    return upstream(self)


@PATCH.wraps(CALLBACKS, "CallbackHandler.on_train_begin")
def count_plainly(upstream: Upstream, self: Any, args: Any, state: Any, *a: Any, **k: Any) -> Any:
    if isinstance(state.global_step, Divided):
        state.global_step = int(state.global_step)
    return upstream(self, args, state, *a, **k)


@PATCH.wraps(
    MODULE, "skip_first_batches", outside=("accelerate-resume-order", "transformers-replay")
)
def skip_the_consumed_rows(upstream: Upstream, dataloader: Any, num_batches: int = 0) -> Any:
    run = run_of(dataloader)
    if not (run and (place := _saved_place(run))):
        return upstream(dataloader, num_batches)
    rest = upstream(dataloader, num_batches - run.uncounted[1])
    if hasattr(rest, "set_epoch"):  # Older releases of accelerate start it in epoch 0.
        rest.set_epoch(place[0])
    return rest


@PATCH.wraps(CALLBACKS, "CallbackHandler.on_substep_end")
def note_a_batch_without_a_step(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    """On older releases, a step can span the end of an epoch."""
    if run := run_of(self):
        run.has_accumulated = True
    return upstream(self, *args, **kwargs)


@PATCH.wraps(CALLBACKS, "CallbackHandler.on_epoch_end", outside=("transformers-empty-shard",))
def go_on_to_the_next_epoch(
    upstream: Upstream, self: Any, args: Any, state: Any, control: Any, **kwargs: Any
) -> Any:
    run = run_of(self)
    is_resumed = run and (run.rest or (run.resumed_loader is not None and _saved_place(run)))
    if run and is_resumed and not run.has_finished_an_epoch:
        run.has_finished_an_epoch = True
        was_saved_at_its_end = state.global_step == run.saved_state["global_step"]
        if was_saved_at_its_end and not run.has_accumulated:
            # Older releases take this for the end of the data, and wait for a batch to load this.
            control.should_training_stop = False
            run.trainer._load_rng_state(run.checkpoint)
            if args.save_strategy == "epoch":  # The epoch's evaluation and save have happened.
                return control
    return upstream(self, args, state, control, **kwargs)


@PATCH.reproducer
def resume_in_the_second_epoch() -> Seen:
    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.trainer_job import resume_trainer

    rows = resume_trainer(rows=10, saved_at=15, steps=17).rows
    text = f"10 rows, resumed at step 15: trains on rows {rows}"
    return judge(rows, healthy=[5, 6], faulty=rows in ([0, 1], []), text=text)
