"""A one-layer Llama and a `Trainer` that leaves it as it is, so that losses can be compared.

A sample is a number, which seeds its tokens. The labels of `UNLABELLED` are all -100.
"""

from collections.abc import Sequence
from typing import Any

UNLABELLED = -1
VOCABULARY, LENGTH = 16, 6
PAD, EOS = 0, 1


def model() -> Any:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=VOCABULARY,
        intermediate_size=VOCABULARY,
        num_hidden_layers=1,
        num_attention_heads=1,
        initializer_range=0.3,
        pad_token_id=PAD,
        bos_token_id=None,
        eos_token_id=EOS,
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config)


def rows(samples: Sequence[int]) -> list[dict[str, list[int]]]:
    def row(sample: int) -> dict[str, list[int]]:
        ids = [2 + (sample + 2) * (place + 1) ** 2 % (VOCABULARY - 3) for place in range(LENGTH)]
        ignored = LENGTH if sample == UNLABELLED else 1 + sample % 3
        return {"input_ids": ids, "labels": [-100] * ignored + ids[ignored:]}

    return list(map(row, samples))


def options(**changes: Any) -> dict[str, Any]:
    """Return quiet training arguments for one pass, one sample a batch, that learns nothing."""
    return {
        "output_dir": "output",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "learning_rate": 0.0,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
    } | changes


def in_order(trainer: Any) -> Any:
    """Have a trainer read its samples as they are listed, and print nothing."""
    from transformers import PrinterCallback

    trainer._get_train_sampler = lambda *_: list(range(len(trainer.train_dataset)))
    trainer.remove_callback(PrinterCallback)
    return trainer


def trainer(samples: Sequence[int], trainer_class: Any = None, **changes: Any) -> Any:
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(**options(**changes))
    return in_order((trainer_class or Trainer)(model(), arguments, train_dataset=rows(samples)))
