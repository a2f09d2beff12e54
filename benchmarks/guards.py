"""What the shard guards add to a step of a tiny model on two Gloo ranks, and what a vote costs.

Each step is short and each epoch has only 40 of them, so that any overhead weighs the most.
"""

import gc
import itertools
import logging
import os
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._dynamo  # Or each forked rank imports it anew.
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


def accelerate_job(shape: str = "even") -> Prepare:
    """With the shapes "cycle" and "sample", passes keep ending on one rank alone."""
    import accelerate

    def prepare() -> Callable[[], object]:
        config = accelerate.DataLoaderConfiguration(even_batches=False)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        rank = accelerator.process_index
        layer = torch.nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
        rows: Any = torch.ones(8 * ((5, 7)[rank] if shape == "cycle" else STEPS), 32, 64)
        loaders = [torch.utils.data.DataLoader(each, batch_size=4) for each in (rows, rows[:16])]
        model, loader, few = accelerator.prepare(layer, *loaders)
        loader.rng_types = few.rng_types = None  # Or each pass would begin with a broadcast.

        def train() -> None:
            batches = itertools.chain.from_iterable(itertools.repeat(loader))
            for step, batch in zip(range(STEPS), batches, strict=False):
                if shape == "sample" and rank == 0 and step % 5 == 4:
                    list(few)
                loss = model(batch).square().mean()
                accelerator.gather(loss.detach())
                accelerator.backward(loss)

        return train

    return prepare


def wall_time(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


JOBS: list[tuple[str, str, Callable[[], Prepare], str]] = [
    ("accelerate", "step", accelerate_job, "<= 1.03"),
    ("accelerate", "ranks cycle", partial(accelerate_job, "cycle"), "<= 1.2"),
    ("accelerate", "rank 0 samples", partial(accelerate_job, "sample"), "<= 1.2"),
    ("transformers", "step", transformers_job, "<= 1.03"),
    ("lightning", "step", lightning_job, "<= 1.03"),
]


def overhead(prepare: Prepare, library: str, clock: Callable[[Any], float], rank: int) -> float:
    """Return the ratio of a job's time with the guard on and off."""

    def cost(switch: Callable[[str], None]) -> float:
        gc.unfreeze()  # Switching has to search for what is frozen, which is slow.
        switch(f"{library}-empty-shard")
        return clock(prepare())

    return ratio(partial(cost, shimkit.enable), partial(cost, shimkit.disable), ROUNDS)


def thread_percent(prepare: Prepare, rank: int) -> float:
    """Return the share of a core that the guard's thread takes while a job trains."""
    shimkit.enable("accelerate-empty-shard")
    work = prepare()
    (thread,) = (each.ident for each in threading.enumerate() if each.name == "shimkit")
    assert thread
    clock = time.pthread_getcpuclockid(thread)
    start = time.clock_gettime(clock)
    seconds = wall_time(lambda: [work() for _ in range(ROUNDS)])
    return 100 * (time.clock_gettime(clock) - start) / seconds


def vote_microseconds(rank: int) -> float:
    loader = shimkit.lockstep(range(VOTES))
    return 1e6 * min(wall_time(lambda: list(loader)) for _ in range(3)) / VOTES


def main() -> None:
    warnings.simplefilter("ignore")
    shimkit.disable("all")
    for library, name, job, goal in JOBS:
        # Only the clock on the wall shows a wait, which is what the other jobs are about.
        clock, unit = (cpu_time, "CPU time") if name == "step" else (wall_time, "wall time")
        outcomes = run_ranks(partial(overhead, job(), library, clock), deadline=900)
        report(f"{library} on two ranks: {name}, {unit}", results_of(outcomes)[0], goal)
    shares = results_of(run_ranks(partial(thread_percent, accelerate_job())))
    report("the guard's thread, in percent of a core", shares[0])
    report("one vote on two ranks, in microseconds", results_of(run_ranks(vote_microseconds))[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(offline_environment(scratch))
        os.chdir(scratch)
        torch.set_num_threads(1)
        main()
