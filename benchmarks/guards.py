"""What the shard guards add to a step of a tiny model on two Gloo ranks, and what a vote costs.

Each step is short and each epoch has only 40 of them, so that any overhead weighs the most.
"""

import importlib.util
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import shimkit
from measure import cpu_time, ratio, report
from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._rigs.reproducing import offline_environment

STEPS, ROUNDS, VOTES = 40, 25, 2000
Prepare = Callable[[], Callable[[], object]]


def tokens() -> Any:
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (STEPS * 8, 32))]


def transformers_job() -> Prepare:
    import transformers
    import transformers.trainer

    transformers.logging.set_verbosity_error()
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=256)
    model, rows = transformers.GPT2LMHeadModel(config), tokens()

    def prepare() -> Callable[[], object]:
        arguments = transformers.TrainingArguments(
            "out", use_cpu=True, per_device_train_batch_size=4, num_train_epochs=1
        )
        arguments.set_save("no").set_logging("no", report_to="none").disable_tqdm = True
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        return lambda: trainer.train()

    return prepare


def lightning_job() -> Prepare:
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Model(lightning.LightningModule):  # type: ignore[misc,unused-ignore]
        def __init__(self) -> None:
            super().__init__()
            self.embed = torch.nn.Embedding(256, 64)
            self.layer = torch.nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)

        def training_step(self, batch: Any) -> Any:
            return self.layer(self.embed(batch["input_ids"])).square().mean()

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 0.01)

    loader = torch.utils.data.DataLoader(tokens(), batch_size=4)

    def prepare() -> Callable[[], object]:
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True
        )
        model = Model()
        return lambda: trainer.fit(model, loader)

    return prepare


def wall_time(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def overheads(prepare: Prepare, library: str, rank: int) -> list[float]:
    """Return the ratios of CPU time and of wall time, with the guard on and off."""

    def cost(switch: Callable[[str], None], clock: Callable[[Any], float]) -> float:
        switch(f"{library}-empty-shard")
        return clock(prepare())

    return [
        ratio(partial(cost, shimkit.enable, clock), partial(cost, shimkit.disable, clock), ROUNDS)
        for clock in (cpu_time, wall_time)
    ]


def vote_microseconds(rank: int) -> float:
    loader = shimkit.lockstep(range(VOTES))
    return 1e6 * min(wall_time(lambda: list(loader)) for _ in range(3)) / VOTES


def main() -> None:
    warnings.simplefilter("ignore")
    shimkit.disable("all")
    for library, job in [("transformers", transformers_job), ("lightning", lightning_job)]:
        if importlib.util.find_spec(library):
            outcomes = run_ranks(partial(overheads, job(), library), deadline=900)
            cpu, wall = results_of(outcomes)[0]
            report(f"{library} step on two ranks, CPU time", cpu, "<= 1.02")
            report(f"{library} step on two ranks, wall time", wall, "<= 1.02")
    report("one vote on two ranks, in microseconds", results_of(run_ranks(vote_microseconds))[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(offline_environment(scratch))
        os.chdir(scratch)
        torch.set_num_threads(1)
        main()
