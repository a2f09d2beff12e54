"""`resume_from_checkpoint=True` takes the newest folder, even if a kill cut its writing short."""

import glob
import os
from typing import Any

from shimkit._loaders.exchange import from_all_ranks
from shimkit._loaders.files import files_cut_short
from shimkit._loaders.messages import is_first_process, log
from shimkit.patches.transformers._adapter import RESUME_FILES, STATE_FILE, TRAINER, read_json
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "transformers-half-written",
    topic="resume",
    symptom="After a kill in the middle of a save, resume_from_checkpoint=True crashes on every "
    "restart.",
    cause="It takes the folder with the highest number, whether or not that is complete.",
    cure="Takes the newest folder that is whole on every node. The ranks agree on it as training "
    "starts, where they meet anyway.",
    window=Window("4.46.1", fault_is_older=True),
    needs=("accelerate", "torch"),
)


@PATCH.wraps(TRAINER, "Trainer.train")
def resume_from_a_whole_checkpoint(
    upstream: Upstream, self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if resume_from_checkpoint:
        resume_from_checkpoint = _agree(resume_from_checkpoint, self.args)
    return upstream(self, resume_from_checkpoint, *args, **kwargs)


def _agree(asked: Any, arguments: Any) -> Any:
    folders = _newest_first(arguments.output_dir)
    # Many scripts look the newest folder up themselves.
    is_newest = asked is True or [os.path.realpath(asked)] == [*map(os.path.realpath, folders[:1])]
    # Only as far back as needed: there may be many, on a slow disk.
    whole = filter(_is_whole, folders if is_newest else [])
    own = next(whole, None)
    while True:
        step = int(own.rpartition("-")[2]) if own else -1
        steps = from_all_ranks(step) if arguments.world_size > 1 else [step]
        if min(steps) in (-1, max(steps)):
            break
        own = next(whole, None) if step > min(steps) else own
    if own is None or -1 in steps or own == folders[0]:
        return asked
    if is_first_process():
        log(PATCH.id, f"{folders[0]} is not whole on every node, so training resumes from {own}.")
    return own


def _is_whole(folder: str) -> bool:
    return bool(read_json(folder, STATE_FILE)) and not files_cut_short(folder, RESUME_FILES)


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
