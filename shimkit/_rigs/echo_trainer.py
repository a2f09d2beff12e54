"""A `Trainer` whose model predicts each row's number, and has their mean for its loss."""

from typing import Any

import torch
import transformers

from shimkit._rigs import tiny_llama


class Echo(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, labels: Any) -> dict[str, Any]:
        return {"loss": (self.weight * labels).mean(), "logits": self.weight * labels}


def row(number: int) -> dict[str, int]:
    return {"labels": number}


def trainer(kind: Any = transformers.Trainer, model: Any = None, **changes: Any) -> Any:
    """Return a trainer for the process group that this rank is in, if any."""
    backend = "gloo" if torch.distributed.is_initialized() else None
    options = tiny_llama.options(ddp_backend=backend, **changes)
    made = kind(model or Echo(), transformers.Seq2SeqTrainingArguments(**options))
    made.remove_callback(transformers.PrinterCallback)
    return made
