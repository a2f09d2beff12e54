"""TRL's real trainers around the model of `tiny_llama`, with a tokenizer made on the spot."""

from collections.abc import Sequence
from typing import Any

from shimkit._rigs import tiny_llama


def tokenizer() -> Any:
    """Return a tokenizer whose words are the ids themselves: "3 4" is [3, 4]."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<eos>", *map(str, range(2, tiny_llama.VOCABULARY))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
    )


def sft(samples: Sequence[int], trainer_class: Any = None, **changes: Any) -> Any:
    """Return an `SFTTrainer` that trains and evaluates on the samples."""
    import datasets
    import trl

    rows = datasets.Dataset.from_list(tiny_llama.rows(samples))
    options = tiny_llama.options(dataset_kwargs={"skip_prepare_dataset": True}, **changes)
    trainer = (trainer_class or trl.SFTTrainer)(
        tiny_llama.model(),
        trl.SFTConfig(**options),
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tokenizer(),
    )
    return tiny_llama.in_order(trainer)
