"""An SFT job that is resumed from an epoch's last step skips the next epoch."""

from typing import Any

from shimkit.patches.verl._loader_state import leave_finished_epoch
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "verl-sft-epoch-end",
    topic="resume",
    symptom="Resumed from an epoch's last step, SFT skips the next epoch. If that is the last one, "
    "the job ends without a step.",
    cause="The trainer goes on to the next epoch, but its loader's state is still that of the one "
    "before, with no batch left.",
    cure="Runs the loader through that empty remainder before the training starts.",
    window=Window("0.7.1"),
    upstream="https://github.com/verl-project/verl/issues/7401",
    needs=("hydra", "torchdata"),
)


@PATCH.wraps("verl.trainer.sft_trainer", "SFTTrainer.fit")
@PATCH.wraps("verl.trainer.sft_trainer_ray", "SFTTrainer.fit")
def begin_the_next_epoch(upstream: Upstream, self: Any) -> Any:
    leave_finished_epoch(self.train_dataloader, self.resume_global_step, self.total_training_steps)
    return upstream(self)


@PATCH.reproducer
def resume_after_the_first_of_two_epochs() -> Seen:
    import tempfile

    from shimkit._rigs import verl_jobs
    from shimkit._rigs.ranks import results_of, run_ranks
    from shimkit._rigs.reproducing import judge

    def resume(rank: int) -> int:
        with tempfile.TemporaryDirectory() as folder:
            verl_jobs.sft(range(4), folder)
            return len(verl_jobs.sft(range(4), folder, f"{folder}/global_step_2"))

    (steps,) = results_of(run_ranks(resume, 1))
    text = f"resumed after step 2 of 4, at an epoch's end, it takes {steps} steps"
    return judge(steps, healthy=2, faulty=steps == 0, text=text)
