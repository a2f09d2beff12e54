"""How long `Trainer` takes to its first step after a resume, and what seeking costs each step.

The stream is four Parquet files of 50,000 texts, which a map turns into 32 tokens, shuffled with a
buffer of 1,000. The model is one embedding, so that the data weighs the most.
"""

import tempfile
import warnings
from typing import Any

import datasets
import torch
import transformers

import shimkit
from measure import cpu_time, defaults, ratio, report, switching

LATE = 20_000
EXACT = f"{defaults()},exact-resume"


class Embedding(torch.nn.Module):  # type: ignore[misc]
    _keys_to_ignore_on_save = None

    def __init__(self) -> None:
        super().__init__()
        self.table = torch.nn.Embedding(256, 8)

    def forward(self, input_ids: Any, labels: Any) -> dict[str, Any]:
        return {"loss": self.table(input_ids).square().mean()}


class SaveAt(transformers.TrainerCallback):  # type: ignore[misc]
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save = state.global_step == LATE


def tokenize(row: dict[str, str]) -> dict[str, list[int]]:
    tokens = list(row["text"].encode())
    return {"input_ids": tokens, "labels": tokens}


def trainer(folder: str, texts: Any, model: Any, steps: int) -> Any:
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, max_steps=steps, per_device_train_batch_size=8, disable_tqdm=True
    )
    arguments.set_save("no").set_logging("no", report_to="none")
    stream = texts.map(tokenize, remove_columns="text").shuffle(seed=0, buffer_size=1000)
    job = transformers.Trainer(model, arguments, train_dataset=stream)
    job.remove_callback(transformers.PrinterCallback)
    return job


def main(folder: str) -> None:
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", UserWarning)
    rows = datasets.Dataset.from_dict({"text": [f"{row:032}" for row in range(200_000)]})
    files = [f"{folder}/{index}.parquet" for index in range(4)]
    for index, file in enumerate(files):
        rows.shard(4, index).to_parquet(file, batch_size=1000)
    texts = datasets.IterableDataset.from_parquet(files)

    shimkit.enable("exact-resume")
    first = trainer(folder, texts, Embedding(), LATE)
    first.add_callback(SaveAt())
    first.train()

    def first_step(step: int) -> float:
        job = trainer(folder, texts, Embedding(), step + 1)
        return cpu_time(lambda: job.train(f"{folder}/checkpoint-{step}" if step else None))

    def late() -> float:
        return first_step(LATE)

    report("seek at step 20,000 over a fresh start", ratio(late, lambda: first_step(0), 9))
    seek, replay = (side() for side in switching(EXACT, late))
    report("seconds to the first step at 20,000: seek", seek)
    report("seconds to the first step at 20,000: replay", replay)
    report("replay over seek at step 20,000", replay / seek)

    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=256)
    model = transformers.GPT2LMHeadModel(config)
    exact, unpatched = switching(EXACT, lambda: cpu_time(trainer(folder, texts, model, 32).train))
    report(
        "steps per second with exact-resume (tiny GPT-2)", ratio(unpatched, exact, 21), ">= 0.98"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
