"""`resume_from_checkpoint=True` takes the newest folder, even if a kill cut its writing short."""

import glob
import os
from typing import Any

from shimkit._streams.loader_state import notify
from shimkit.patches.transformers._run import TRAINER, read_json
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "transformers-half-written",
    topic="resume",
    symptom="After a kill in the middle of a save, resume_from_checkpoint=True crashes on every "
    "restart.",
    cause="It takes the folder with the highest number, whether or not that is complete.",
    cure="Takes the newest folder with a whole trainer_state.json, which is written last.",
    window=Window("4.46.1", fault_is_older=True),
    opt_in=True,
    group="exact-resume",
    needs=("accelerate", "torch"),
)


@PATCH.wraps(TRAINER, "Trainer.train")
def resume_from_a_whole_checkpoint(
    upstream: Upstream, self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if resume_from_checkpoint is True:
        folders = _newest_first(self.args.output_dir)
        whole = next((each for each in folders if read_json(each, "trainer_state.json")), None)
        if whole and whole != folders[0]:
            notify(f"{folders[0]} was not written to the end, so training resumes from {whole}.")
            resume_from_checkpoint = whole
    return upstream(self, resume_from_checkpoint, *args, **kwargs)


def _newest_first(output_dir: str) -> list[str]:
    steps = [name.partition("-")[2] for name in glob.glob("checkpoint-*", root_dir=output_dir)]
    numbers = sorted(filter(str.isdecimal, steps), key=int, reverse=True)
    folders = [os.path.join(output_dir, f"checkpoint-{number}") for number in numbers]
    return list(filter(os.path.isdir, folders))


@PATCH.reproducer
def resume_beside_an_empty_folder() -> Seen:
    from shimkit._rigs.reproducing import crash_or, judge
    from shimkit._rigs.trainer_job import resume_trainer

    def attempt() -> Seen:
        rows = resume_trainer(rows=10, saved_at=2, steps=3, half_written="checkpoint-3").rows
        return judge(rows, healthy=[2], faulty=False, text="resumes from the checkpoint before")

    return crash_or(attempt, ValueError, "valid checkpoint")
