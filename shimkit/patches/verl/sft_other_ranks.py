"""An SFT job that is resumed on another number of data-parallel ranks repeats or skips rows.

The ranks take turns in one shuffled order. So as long as the global batch stays, the same steps
cover the same rows on any number of ranks, and only a rank's own count of rows has to change.
"""

import itertools
from pathlib import Path
from typing import Any

from shimkit.patches.verl._loader_state import batches_in, sampler_state_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "verl-sft-other-ranks",
    topic="resume",
    symptom="Resumed inside an epoch on another number of data-parallel ranks, SFT repeats or "
    "skips rows.",
    cause="Each rank skips as many rows as an old rank had read, and a rank without a saved state "
    "starts the epoch again.",
    cure="Has each rank skip its own share of the steps taken, if train_batch_size is unchanged.",
    window=Window("0.7.1"),
    needs=("hydra", "torchdata"),
)


@PATCH.wraps("verl.utils.checkpoint.checkpoint_handler", "CheckpointHandler._load_dataloader_state")
def share_out_the_rest(upstream: Upstream, self: Any, checkpoint_path: str) -> Any:
    import torch
    from torch.utils.data import DistributedSampler

    loader = self.train_dataloader
    sampler: Any = getattr(loader, "sampler", None)
    files = (Path(checkpoint_path, f"data_{rank}.pt") for rank in itertools.count())
    saved = list(itertools.takewhile(Path.exists, files))
    is_plain = type(sampler) is DistributedSampler and not hasattr(loader.dataset, "state_dict")
    if not is_plain or len(saved) in (0, sampler.num_replicas):
        return upstream(self, checkpoint_path)
    # As upstream loads it. All ranks' states hold the same counts.
    state = torch.load(saved[sampler.rank % len(saved)], map_location="cpu", weights_only=False)
    counts, own_rows = sampler_state_in(state), batches_in(state) * loader.batch_size
    if counts.get("samples_yielded", -1) * len(saved) != own_rows * sampler.num_replicas:
        return upstream(self, checkpoint_path)  # Another global batch, or files on other nodes.
    counts["samples_yielded"] = own_rows
    return loader.load_state_dict(state)


@PATCH.reproducer
def resume_two_ranks_on_one() -> Seen:
    import tempfile

    from shimkit._rigs import verl_jobs
    from shimkit._rigs.ranks import results_of, run_ranks
    from shimkit._rigs.reproducing import judge

    with tempfile.TemporaryDirectory() as folder:

        def train(ranks: int, resume_from: str | None = None) -> list[Any]:
            def job(rank: int) -> Any:
                return verl_jobs.sft(range(4), folder, resume_from, total_epochs=1)

            return results_of(run_ranks(job, ranks))

        seen = [row for steps in train(2) for row in steps[0]]
        ((rest,),) = train(1, f"{folder}/global_step_1")
    count = len({*seen, *rest})
    text = f"saved on two ranks and resumed on one, an epoch of 4 rows trains on {count}"
    return judge(count, healthy=4, faulty=count == 3, text=text)
