"""`Trainer` works out its epoch, its place in it and its total steps from the step counter alone.

On another layout, all three come out wrong. Here the checkpoint's own epoch and rows count, and
`_loaders/resharing.py` shares the rest of that epoch out anew. The loop runs that rest as a short
epoch. From then on the counter no longer tells the epoch, so later checkpoints say so.
"""

import contextlib
import glob
import math
from dataclasses import dataclass
from typing import Any

from shimkit._loaders.position import Entry, layout_in, positions_in
from shimkit._loaders.prepared import base_of, batches_in_a_peek, batches_per_step
from shimkit._loaders.protocols import is_plain, resumes_itself
from shimkit._loaders.resharing import changes_for, reshare
from shimkit._loaders.sampling import sampling_of
from shimkit._loaders.sources import Source
from shimkit._loaders.tracker import rest_lengths, track
from shimkit._streams.side_table import SideTable
from shimkit.patches.transformers._adapter import (
    CALLBACKS,
    LENGTH,
    TRAINER,
    Divided,
    Rest,
    Run,
    follow_runs,
    order_file,
    run_of,
)
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "transformers-resume-layout",
    topic="resume",
    symptom="A job that is resumed with other ranks, workers, batch size or accumulation repeats "
    "some rows and never reads others, and ends in another epoch than it should.",
    cause="Trainer turns its step counter into an epoch and a skip by the new settings.",
    cure="Shares the untrained rows of the saved epoch out among the new ranks, or refuses. The "
    "total steps become those done plus those that remain.",
    window=Window("4.46.1", fault_is_older=True),
    requires=("accelerate-resume-layout", "transformers-resume-epoch", "transformers-resume-order"),
    upstream="https://github.com/huggingface/transformers/issues/22580",
    needs=("accelerate", "torch"),
)

follow_runs(PATCH)

_OTHERS = ("transformers-resume-epoch", "transformers-resume-order")


@dataclass
class _Plan:
    epoch: int
    steps_to_skip: int
    source: Source | None
    batches_left: int | None  # In that epoch, on each rank, if it is shared out and has a length.
    max_steps: int  # The job's own.


_plans: SideTable[list[_Plan]] = SideTable(list)  # By the run.


def _plan_of(part: Any) -> tuple[Run, _Plan] | tuple[None, None]:
    run = run_of(part)
    return (run, _plans[run][0]) if run and _plans[run] else (None, None)


@PATCH.wraps(TRAINER, "Trainer._inner_training_loop")
def plan_with_the_loader(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    run, max_steps = run_of(self), self.args.max_steps
    if not (run and run.checkpoint and run.saved_entry) or self.args.ignore_data_skip:
        return upstream(self, *args, **kwargs)

    # `auto_find_batch_size` comes here again, with a smaller batch.
    run.earlier_loader, run.rest = self.callback_handler.train_dataloader, None
    run.is_reported = run.is_recounted = False

    def get_loader(get: Upstream, *a: Any, **k: Any) -> Any:
        run.first_loader = get(*a, **k)
        _plans[run][:] = filter(None, [_plan(run)])
        if _plans[run] and run.has_length:
            self.args.max_steps = _total_steps(run, _plans[run][0])
        return run.first_loader

    try:
        with temporarily(self, "get_train_dataloader", get_loader, once=True):
            return upstream(self, *args, **kwargs)
    finally:
        if _plans[run]:
            self.args.max_steps = max_steps


def _plan(run: Run) -> _Plan | None:
    base, entry, args = base_of(run.loader), run.saved_entry, run.trainer.args
    if not (entry and is_plain(base)) or resumes_itself(base):
        return None
    saved, then, now = positions_in(entry)[0], layout_in(entry), run.place.layout
    is_changed = bool(changes_for(base, run.place, entry))
    is_changed |= then.accumulation != now.accumulation and run.has_length
    if saved.sampling and (ours := sampling_of(base)) and ours["rows"] != saved.sampling["rows"]:
        return None  # The checkpoint starts a stage on other data.
    was_shared_out = _is_shared_out(entry)
    if PATCH.id not in saved.extras and not (is_changed and _skip_is_wrong(run, entry)):
        return None
    epoch, source, left = saved.epoch or 0, None, None
    if not (is_changed or was_shared_out):
        steps = math.ceil(saved.rows / run.rows_per_batch / now.accumulation)
        return _Plan(epoch, steps, None, None, args.max_steps) if run.has_length else None
    if saved.rows or was_shared_out:
        run.report(whole := _with_rank_files(run, entry))
        source = reshare(base, run.place, whole, PATCH.id)
        if source is None:
            return None
    if source and run.has_length:
        left = math.ceil(round((epoch + 1 - run.saved_state["epoch"]) * run.batches_per_epoch(), 6))
        if source.length is not None:
            left = math.ceil(source.length / batches_per_step(run.loader))
    return _Plan(epoch, 0, source, left, args.max_steps)


def _is_shared_out(entry: Entry) -> bool:
    return bool(positions_in(entry)[0].extras.get(PATCH.id, {}).get("is_shared_out"))


def _skip_is_wrong(run: Run, entry: Entry) -> bool:
    """With one order and a fitting global batch, `Trainer` is right, and is left to it."""
    saved, then, now = positions_in(entry)[0], layout_in(entry), run.place.layout
    rows = saved.rows * (1 if then.split == "dispatch" else then.ranks)
    per_batch = run.rows_per_batch * (1 if now.split == "dispatch" else now.ranks)
    if run.reads_a_stream:
        is_one_order = then.has_one_order and now.has_one_order and not rows % per_batch
        is_same_step = not run.has_length or rows // per_batch == now.accumulation * (
            run.saved_state["global_step"] - (saved.epoch or 0) * _steps_per_epoch(run)
        )
        return not (is_one_order and is_same_step)
    old, new = saved.sampling, sampling_of(base_of(run.loader))
    if not (old and new):
        return False
    old_step = old["per_batch"] * then.accumulation * (1, then.ranks)[then.split == "dispatch"]
    new_step = new["per_batch"] * now.accumulation * batches_per_step(run.loader)
    is_drawn_alike = old["kind"] not in ("RandomSampler", "LengthGroupedSampler")
    length = saved.extras.get(LENGTH)
    if (
        not old["length"]
        and length
        and length * now.accumulation == (run.length or 0) * then.accumulation
    ):
        return False  # A sampler of the job's own, with as many steps in an epoch as before.
    if old["has_batches"]:
        old_step, new_step = old_step * then.batch_size, new_step * now.batch_size
    elif old["length"] and new["length"]:
        old_step, new_step = old_step * new["length"], new_step * old["length"]
    return not (is_drawn_alike and old_step == new_step)


def _with_rank_files(run: Run, entry: Entry) -> Entry:
    """`trainer_state.json` has the count of rows. The ranks' files have their orders."""
    positions: dict[str, Any] = {}
    for name in glob.glob(order_file("*"), root_dir=run.checkpoint):
        with contextlib.suppress(ValueError):
            positions |= run.read(name)["positions"]
    if not positions and _is_shared_out(entry):
        raise ValueError(
            f"{run.checkpoint} lacks its files {order_file('*')}, which say how its epoch was "
            "shared out. To go on without them, and repeat or lose rows of that epoch, set "
            f"SHIMKIT_DISABLE={PATCH.id}."
        )
    whole = entry.copy()
    whole["positions"] = positions or entry["positions"]
    return whole


def _steps_per_epoch(run: Run, batches: int | None = None) -> int:
    batches = run.batches_per_epoch() if batches is None else batches
    steps = batches / int(run.trainer.args.gradient_accumulation_steps)
    # Before that method came, Trainer left an epoch's last, short step out of its count.
    is_old = not hasattr(run.trainer, "set_initial_training_values")
    return math.floor(steps) if is_old else math.ceil(steps)


def _total_steps(run: Run, plan: _Plan) -> int:
    """Return `max_steps`, which `Trainer` divides by an epoch's steps to get its epochs."""
    done, whole = run.saved_state["global_step"], max(_steps_per_epoch(run), 1)
    left = whole - plan.steps_to_skip
    if plan.batches_left is not None:
        left = _steps_per_epoch(run, plan.batches_left)
    total = plan.max_steps
    if total <= 0:
        later = run.trainer.args.num_train_epochs - plan.epoch - 1
        total = done + max(left + math.ceil(later * whole), 0)
    return Divided(total, plan.epoch + 1 + max(math.ceil((total - done - left) / whole), 0), 0)


@PATCH.wraps(TRAINER, "Trainer._load_callback_state", outside=_OTHERS)
def start_in_the_saved_epoch(upstream: Upstream, self: Any) -> Any:
    run, plan = _plan_of(self)
    if run and plan:
        step, run.is_recounted = self.state.global_step, True
        self.state.global_step = Divided(step, plan.epoch, plan.steps_to_skip)
        run.rest = Rest(plan.source, plan.epoch, step) if plan.source else None
    return upstream(self)


@PATCH.wraps(CALLBACKS, "CallbackHandler.on_train_begin", inside=_OTHERS)
def finish_the_saved_epoch(upstream: Upstream, self: Any, args: Any, *a: Any, **k: Any) -> Any:
    run, plan = _plan_of(self)
    if not (run and plan):
        return upstream(self, args, *a, **k)
    args.max_steps, run.trainer.state.max_steps = plan.max_steps, int(run.trainer.state.max_steps)
    if plan.source:
        track(base_of(run.loader)).resume(plan.source, peek=batches_in_a_peek(run.loader))
    control = upstream(self, args, *a, **k)
    if plan.source and plan.batches_left is not None:  # Older releases ask in each epoch.
        rest_lengths[base_of(run.loader)][:] = [plan.batches_left * batches_per_step(run.loader)]
    return control


@PATCH.wraps(TRAINER, "Trainer._run_epoch", optional=True)
def run_a_short_epoch(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    run, plan = _plan_of(self)
    if run and plan and plan.batches_left is not None and kwargs.get("epoch") == plan.epoch:
        kwargs["steps_in_epoch"] = plan.batches_left
        kwargs["num_update_steps_per_epoch"] = _steps_per_epoch(run, plan.batches_left)
    return upstream(self, *args, **kwargs)


@PATCH.wraps(CALLBACKS, "CallbackHandler.on_step_end", outside=("transformers-even-epochs",))
def count_on_from_the_saved_part(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The loop takes the rest for a whole epoch."""
    run, plan = _plan_of(self)
    if run and plan and run.rest:
        state, saved = run.trainer.state, run.saved_state["epoch"]
        part = state.epoch - plan.epoch
        if part < 1:
            state.epoch = saved + part * (plan.epoch + 1 - saved)
    return upstream(self, *args, **kwargs)


@PATCH.wraps(CALLBACKS, "CallbackHandler.on_epoch_end", outside=_OTHERS)
def go_on_with_whole_epochs(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    run, _ = _plan_of(self)
    if run and run.rest:
        rest_lengths[base_of(run.loader)].clear()
    return upstream(self, *args, **kwargs)


@PATCH.reproducer
def resume_with_a_larger_batch() -> Seen:
    from shimkit._rigs.trainer_job import epoch_with_another_accumulation

    rows = epoch_with_another_accumulation()
    return Seen(sorted(rows) != list(range(24)), f"the epoch holds {len(set(rows))} of 24 rows")
