"""`Trainer` resumes an epoch by skipping batches in an order that it has drawn anew.

Here each rank saves what the order of its pass was drawn from. `accelerate-resume-order` then has
the loader that skips draw the same.
"""

import contextlib
from typing import Any

from shimkit._loaders.position import Position, positions_in
from shimkit._loaders.prepared import base_of
from shimkit._loaders.protocols import is_plain
from shimkit._loaders.sources import Source
from shimkit._loaders.tracker import track
from shimkit.patches.transformers._adapter import (
    CALLBACKS,
    TRAINER,
    Run,
    follow_runs,
    order_file,
    run_of,
)
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "transformers-resume-order",
    topic="resume",
    symptom="A resume after the first epoch repeats some rows and never reads others, when rows "
    "are grouped by length, under GRPO, or with a shuffled table on several ranks.",
    cause="The sampler draws its order from a generator or an epoch that has started over.",
    cure="Saves what the order was drawn from, and draws it again.",
    window=Window("4.46.1", fault_is_older=True),
    requires=("accelerate-resume-order",),
    needs=("accelerate", "torch"),
)

follow_runs(PATCH)


@PATCH.wraps(TRAINER, "Trainer._save_checkpoint")
def save_order(
    upstream: Upstream, self: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
) -> Any:
    run = run_of(self)
    if run and is_plain(base := base_of(run.loader)) and (counted := run.position()):
        seen = track(base).position(base, run.place)
        if seen.order is None and (saved := _saved_position(run)) and saved.epoch == counted.epoch:
            seen = saved  # The job has sought its place in this pass, and drawn no order.
        position = counted._replace(
            order=seen.order, next_order=seen.next_order, first_batch=seen.first_batch
        )
        if rest := run.rest_in_hand:
            batches = position.rows // run.place.layout.batch_size
            position = position._replace(origin=rest.source.origin_after(batches))
        run.write(order_file(position.process), position, trial, PATCH.id)
    return upstream(self, model, trial, *args, **kwargs)


@PATCH.wraps(CALLBACKS, "CallbackHandler.on_train_begin")
def load_order(upstream: Upstream, self: Any, args: Any, *a: Any, **k: Any) -> Any:
    run = run_of(self)
    if run and is_plain(base := base_of(run.loader)):
        position = None if args.ignore_data_skip else _saved_position(run)
        track(base).resume(position and Source(base, position, PATCH.id), peek=2)
    return upstream(self, args, *a, **k)


def _saved_position(run: Run) -> Position | None:
    """The ranks share one order out, so rank 0's will do for a rank that has none."""
    for process in (run.place.process, 0) if run.checkpoint else ():
        with contextlib.suppress(ValueError):
            position = positions_in(run.read(order_file(process)))[0]
            return position._replace(has_ended=not (position.rows or position.origin))
    return None


@PATCH.reproducer
def resume_in_the_second_epoch() -> Seen:
    from shimkit._rigs.trainer_job import epoch_grouped_by_length

    rows = epoch_grouped_by_length()
    return Seen(len(set(rows)) < len(rows), f"the epoch holds {len(set(rows))} of {len(rows)} rows")
