"""A PPO job that is resumed from an epoch's last step skips the next epoch."""

from typing import Any

from shimkit.patches.verl._loader_state import leave_finished_epoch
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "verl-ppo-epoch-end",
    topic="resume",
    symptom="Resumed from an epoch's last step, PPO or GRPO skips the next epoch.",
    cause="The trainer goes on to the next epoch, but its loader's state is still that of the one "
    "before, with no batch left.",
    cure="Runs the loader through that empty remainder once the checkpoint is loaded.",
    window=Window("0.7.1", "0.7.1", fixed="0.8.0"),
    needs=("torchdata",),
)


@PATCH.wraps("verl.trainer.ppo.ray_trainer", "RayPPOTrainer._load_checkpoint")
def begin_the_next_epoch(upstream: Upstream, self: Any) -> Any:
    result = upstream(self)
    leave_finished_epoch(self.train_dataloader, self.global_steps, self.total_training_steps)
    return result


@PATCH.reproducer
def resume_after_the_first_of_two_epochs() -> Seen:
    from torchdata.stateful_dataloader import StatefulDataLoader

    from shimkit._rigs import verl_jobs
    from shimkit._rigs.reproducing import judge

    saved, resumed = (StatefulDataLoader(range(4), 2) for _ in range(2))
    states = [saved.state_dict() for _ in saved]
    verl_jobs.load_into_ppo(resumed, states[-1], step=2)
    batches = len(list(resumed))
    text = f"resumed at the end of an epoch of 2 batches, the next one has {batches}"
    return judge(batches, healthy=2, faulty=batches == 0, text=text)
