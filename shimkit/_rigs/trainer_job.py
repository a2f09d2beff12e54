"""A tiny transformers `Trainer` job over a stream of numbered rows, for the reproducers."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

from shimkit._rigs.messages import shimkit_log


class Resumed(NamedTuple):
    rows: list[int]
    first_row_read: int
    messages: list[str]


class CountingStream(torch.utils.data.IterableDataset):  # type: ignore[misc]
    def __init__(self, length: int) -> None:
        self.length = length
        self.next_row = 0
        self.rows_read: list[int] = []

    def __iter__(self) -> Iterator[dict[str, int]]:
        while self.next_row < self.length:
            self.rows_read.append(self.next_row)
            self.next_row += 1
            yield {"row": self.next_row - 1}
        self.next_row = 0

    def state_dict(self) -> dict[str, int]:
        return {"next_row": self.next_row}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.next_row = state["next_row"]


class _Model(torch.nn.Module):  # type: ignore[misc]
    _keys_to_ignore_on_save = None

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.rows: list[int] = []

    def forward(self, row: Any) -> dict[str, Any]:
        self.rows += row.tolist()
        return {"loss": (self.weight * row).sum()}


def resume_trainer(*, rows: int, saved_at: int, steps: int, half_written: str = "") -> Resumed:
    """Train up to step `saved_at` with one row a step, then resume up to `steps`."""
    # transformers 4.46 cannot load its own random state on a newer torch without this.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"),
    ):
        _trainer(folder, CountingStream(rows), saved_at).train()
        if half_written:
            os.mkdir(os.path.join(folder, half_written))
        stream = CountingStream(rows)
        trainer = _trainer(folder, stream, steps)
        with shimkit_log("shimkit.resume") as logged, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*no batch since the resume")  # The fault's sign.
            trainer.train(resume_from_checkpoint=True)
    return Resumed(trainer.model.rows, stream.rows_read[0], logged)


def _trainer(
    folder: str, data: Any, steps: int, kind: Any = transformers.Trainer, accumulation: int = 1
) -> Any:
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=steps,
        save_steps=steps,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=accumulation,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = kind(_Model(), arguments, train_dataset=data)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def epoch_grouped_by_length() -> list[int]:
    """Return the rows of a second epoch that is grouped by length, and resumed half-way."""

    class Grouping(transformers.Trainer):  # type: ignore[misc]
        def _get_train_sampler(self, *args: Any) -> Any:
            return transformers.trainer_pt_utils.LengthGroupedSampler(1, lengths=[1] * 16)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"),
    ):
        table = [{"row": row} for row in range(16)]
        first, second = (_trainer(folder, table, steps, Grouping) for steps in (24, 32))
        first.train()
        transformers.set_seed(second.args.seed)
        second.train(resume_from_checkpoint=True)
    return [*first.model.rows[16:], *second.model.rows]


def epoch_with_another_accumulation() -> list[int]:
    """Return the rows of a first epoch that goes on, after 6 rows, with two rows a step."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"),
    ):
        table = [{"row": row} for row in range(24)]
        first = _trainer(folder, table, 6)
        first.train()
        second = _trainer(folder, table, 15, accumulation=2)
        second.train(resume_from_checkpoint=True)
    return [*first.model.rows, *second.model.rows]
