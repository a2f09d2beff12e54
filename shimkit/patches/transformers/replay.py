"""`Trainer` finds its place in a stream by counting batches from the start of the epoch.

That is slow, and right only if the stream's rows come in the same order as before.
"""

from typing import Any

from shimkit._loaders.messages import log, warn_of_rows
from shimkit._loaders.prepared import MODULE
from shimkit.patches.transformers._adapter import LAYOUT, follow_runs, run_of
from shimkit.patching import Patch, Seen, Upstream, Window, is_applied

PATCH = Patch(
    "transformers-replay",
    topic="resume",
    symptom="Resuming a stream reads every batch of the epoch so far again, in silence. With "
    "another world size, batch size or number of workers, it ends up at other rows.",
    cause="The checkpoint holds a count of steps, and no position in the stream.",
    cure="Says how many batches will be read again, and names any setting that has changed.",
    window=Window("4.46.1", fault_is_older=True),
    warns_only=True,
    upstream="https://github.com/huggingface/transformers/issues/31441",
    needs=("accelerate", "torch"),
)

follow_runs(PATCH)


@PATCH.wraps(MODULE, "skip_first_batches")
def say_what_it_costs(upstream: Upstream, dataloader: Any, num_batches: int = 0) -> Any:
    run = run_of(dataloader)
    if run and run.checkpoint and run.reads_a_stream:
        saved, now = run.saved_layout(), run.place.layout
        is_counted_in_rows = run.saved_entry and is_applied("transformers-resume-epoch")
        is_same_order = is_counted_in_rows and saved.has_one_order and now.has_one_order
        is_miscounted = run.has_length and not is_applied(LAYOUT)
        if (changes := now.changes_since(saved)) and (is_miscounted or not is_same_order):
            warn_of_rows(
                PATCH.id,
                f"Since this checkpoint was saved, {changes}. Trainer skips {num_batches} batches, "
                "which may now hold other rows, so rows of this epoch may be repeated or lost. "
                "Resume with the old settings to go on exactly.",
            )
        elif not is_applied("transformers-seek") and run.trainer.is_world_process_zero():
            log(
                PATCH.id,
                f"Trainer will read and discard {num_batches} batches to get back to where it "
                "stopped. With SHIMKIT_ENABLE=exact-resume, its checkpoints hold the stream's "
                "position, and a resume goes straight there.",
            )
    return upstream(dataloader, num_batches)


@PATCH.reproducer
def resume_at_step_three() -> Seen:
    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.trainer_job import resume_trainer

    resumed = resume_trainer(rows=20, saved_at=3, steps=4)
    if is_applied("transformers-seek"):
        return Seen(False, "exact-resume is on, so there is no replay to speak of")
    is_said = any("discard 3 batches" in each for each in resumed.messages)
    text = f"reads 3 batches again, {'and says so' if is_said else 'in silence'}"
    return judge(is_said, healthy=True, faulty=resumed.first_row_read == 0, text=text)
