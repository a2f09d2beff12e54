"""`Trainer` finds its place in a stream by counting batches from the start of the epoch.

That is slow, and right only if a batch holds the same rows as before. So each checkpoint gets a
small file with the settings that decide this.
"""

import json
import os
from typing import Any

from shimkit._streams.loader_state import FORMAT, differences, notify
from shimkit.patches.transformers import seek
from shimkit.patches.transformers._run import LAYOUT_FILE, LOADERS, TRAINER, follow_runs, run_of
from shimkit.patching import Patch, Seen, Upstream, Window, warn_once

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


@PATCH.wraps(TRAINER, "Trainer._save_checkpoint")
def save_layout(
    upstream: Upstream, self: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
) -> Any:
    run = run_of(self)
    if run and self.args.should_save and run.reads_a_stream():
        path = os.path.join(run.new_checkpoint_folder(trial), LAYOUT_FILE)
        with open(path, "w", encoding="utf-8") as file:
            # A setting may be a NumPy integer.
            json.dump({"format": FORMAT, "layout": run.layout()}, file, default=int)
    return upstream(self, model, trial, *args, **kwargs)


@PATCH.wraps(LOADERS, "skip_first_batches")
def say_what_it_costs(upstream: Upstream, dataloader: Any, num_batches: int = 0) -> Any:
    run = run_of(dataloader)
    if run and run.checkpoint and run.reads_a_stream():
        if changes := differences(run.saved_layout(), run.layout()):
            warn_once(
                f"Since this checkpoint was saved, {changes}. Trainer skips {num_batches} batches, "
                "which may now hold other rows, so rows of this epoch may be repeated or lost. "
                "Resume with the old settings to go on exactly."
            )
        elif not seek.PATCH.is_applied and run.trainer.is_world_process_zero():
            notify(
                f"Trainer will read and discard {num_batches} batches to get back to where it "
                "stopped. With SHIMKIT_ENABLE=exact-resume, its checkpoints hold the stream's "
                "position, and a resume goes straight there.",
                key=PATCH.id,
            )
    return upstream(dataloader, num_batches)


@PATCH.reproducer
def resume_at_step_three() -> Seen:
    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.trainer_job import resume_trainer

    resumed = resume_trainer(rows=20, saved_at=3, steps=4)
    if seek.PATCH.is_applied:
        return Seen(False, "exact-resume is on, so there is no replay to speak of")
    is_said = any("discard 3 batches" in each for each in resumed.warnings)
    text = f"reads 3 batches again, {'and says so' if is_said else 'in silence'}"
    return judge(is_said, healthy=True, faulty=resumed.first_row_read == 0, text=text)
