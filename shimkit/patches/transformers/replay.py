"""`Trainer` finds its place in a stream by counting batches from the start of the epoch.

That is slow, and right only if the stream's rows come in the same order as before.
"""

from typing import Any

from shimkit._loaders.messages import warn_of_rows
from shimkit._loaders.prepared import MODULE, base_of
from shimkit._loaders.protocols import is_plain
from shimkit.patches.transformers._adapter import CALLBACKS, LAYOUT, Run, follow_runs, run_of
from shimkit.patching import Patch, Seen, Upstream, Window, is_applied

PATCH = Patch(
    "transformers-replay",
    topic="resume",
    symptom="Resuming a stream reads every batch of the epoch so far again, in silence. With "
    "another world size, batch size or number of workers, it ends up at other rows.",
    cause="The checkpoint holds a count of steps, and no position in the stream.",
    cure="Says in one line where a resume goes on, and how. Names a setting that has changed.",
    window=Window("4.46.1", fault_is_older=True),
    warns_only=True,
    upstream="https://github.com/huggingface/transformers/issues/31441",
    needs=("accelerate", "torch"),
)

follow_runs(PATCH)

_EPOCH = "transformers-resume-epoch"
_ROUNDING = 1e-6


@PATCH.wraps(
    CALLBACKS,
    "CallbackHandler.on_train_begin",
    outside=(_EPOCH, "transformers-resume-order", LAYOUT),
)
def report_the_resume(upstream: Upstream, self: Any, args: Any, *a: Any, **k: Any) -> Any:
    run = run_of(self)
    if run and run.checkpoint and run.saved_state and run.has_a_loader:
        if args.ignore_data_skip:
            run.report().say(PATCH.id, "with a new pass, as ignore_data_skip asks")
        elif not run.trainer.state.epoch % 1 and (run.has_length or is_applied(_EPOCH)):
            run.report().say_nothing_is_left(PATCH.id)
        elif run.reads_a_stream and not is_applied("transformers-seek"):
            run.report().advice = " With SHIMKIT_ENABLE=exact-resume, later resumes seek instead."
        run.report()
    return upstream(self, args, *a, **k)


@PATCH.wraps(MODULE, "skip_first_batches")
def say_what_it_costs(upstream: Upstream, dataloader: Any, num_batches: int = 0) -> Any:
    run = run_of(dataloader)
    says_more = is_applied("accelerate-resume-order") or is_applied("transformers-seek")
    if run and run.is_reported and not (says_more and is_plain(base_of(dataloader))):
        run.report().say(PATCH.id, f"by having Trainer pass over {num_batches:,} batches")
    if run and run.checkpoint and run.reads_a_stream:
        saved, now = run.saved_layout(), run.place.layout
        is_counted_in_rows = run.saved_entry and is_applied(_EPOCH)
        is_same_order = is_counted_in_rows and saved.has_one_order and now.has_one_order
        is_miscounted = run.has_length and not is_applied(LAYOUT)
        if (changes := now.changes_since(saved)) and (is_miscounted or not is_same_order):
            warn_of_rows(
                PATCH.id,
                f"Since this checkpoint was saved, {changes}. Trainer skips {num_batches} batches, "
                "which may now hold other rows, so rows of this epoch may be repeated or lost. "
                "Resume with the old settings to go on exactly.",
            )
            return upstream(dataloader, num_batches)
    if run and run.checkpoint and not run.saved_entry:
        _warn_if_elsewhere(run, num_batches)
    return upstream(dataloader, num_batches)


def _warn_if_elsewhere(run: Run, batches: int) -> None:
    """Any checkpoint says what part of its epoch was done, and steps of another size miss that."""
    done, length = (run.saved_state.get("epoch") or 0) % 1, run.length
    # An epoch's short last batch makes the two differ by less than a step.
    if length and abs(done * length - batches) >= run.place.layout.accumulation - _ROUNDING:
        warn_of_rows(
            PATCH.id,
            f"Since this checkpoint was saved, the size of a step or of the data has changed: "
            f"{done:.1%} of the epoch was done, and Trainer skips {batches / length:.1%}. So rows "
            "of this epoch are repeated or lost. Resume with the old settings to go on exactly.",
        )


@PATCH.reproducer
def resume_at_step_three() -> Seen:
    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.trainer_job import resume_trainer

    resumed = resume_trainer(rows=20, saved_at=3, steps=4)
    if is_applied("transformers-seek"):
        return Seen(False, "exact-resume is on, so there is no replay to speak of")
    is_said = any(" 3 batches" in each for each in resumed.messages)
    text = f"reads 3 batches again, {'and says so' if is_said else 'in silence'}"
    return judge(is_said, healthy=True, faulty=resumed.first_row_read == 0, text=text)
