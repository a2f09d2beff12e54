"""What the shard guards add to a step of a tiny model on two Gloo ranks, and what a vote costs.

Each step is short and each epoch has only 40 of them, so that any overhead weighs the most.
"""

import cProfile
import importlib.util
import itertools
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch._dynamo  # Or each forked rank imports it anew.
import torch.distributed as dist

import shimkit
from measure import cpu_time, ratio, report, switching
from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._rigs.reproducing import offline_environment

STEPS, ROUNDS, VOTES = 40, 25, 2000
Prepare = Callable[[], Callable[[], object]]
Measure = Callable[[Callable[[], object]], float]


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


def function_calls(work: Callable[[], object]) -> float:
    """Count this thread's calls, in Python and into C. A busy machine hardly changes the count.

    It overstates the guard's share: a matrix product counts as one call, like `len`.
    """
    with cProfile.Profile() as profile:
        work()
    return sum(entry.callcount for entry in profile.getstats())


def overhead(prepare: Prepare, library: str, measure: Measure, rank: int) -> float:
    """Return the ratio of a job's cost with the guard on and off."""
    rounds = 3 if measure is function_calls else ROUNDS
    return ratio(*switching(f"{library}-empty-shard", lambda: measure(prepare())), rounds)


def vote_microseconds(rank: int) -> float:
    loader = shimkit.lockstep(range(VOTES))
    return 1e6 * min(wall_time(lambda: list(loader)) for _ in range(3)) / VOTES


def main() -> None:
    warnings.simplefilter("ignore")
    shimkit.disable("all")
    of_step = {function_calls: "", cpu_time: "<= 1.03"}
    of_job = {cpu_time: "", wall_time: "<= 1.2"}
    jobs: list[tuple[str, str, Callable[[], Prepare], Mapping[Any, str]]] = [
        ("transformers", "step", transformers_job, of_step),
        ("lightning", "step", lightning_job, of_step),
        ("accelerate", "step", accelerate_job, of_step),
        ("accelerate", "ranks cycle", partial(accelerate_job, "cycle"), of_job),
        ("accelerate", "rank 0 samples", partial(accelerate_job, "sample"), of_job),
    ]
    for library, name, job, goals in jobs:
        if importlib.util.find_spec(library):
            prepare = job()
            for measure, goal in goals.items():
                outcomes = run_ranks(partial(overhead, prepare, library, measure), deadline=900)
                unit = measure.__name__.replace("_", " ")
                report(f"{library} on two ranks: {name}, {unit}", results_of(outcomes)[0], goal)
    report("one vote on two ranks, in microseconds", results_of(run_ranks(vote_microseconds))[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(offline_environment(scratch))
        os.chdir(scratch)
        torch.set_num_threads(1)
        main()
