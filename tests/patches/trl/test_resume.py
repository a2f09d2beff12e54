"""TRL's trainers inherit `Trainer`'s loop, and so its patches. The model is a one-layer Llama."""

import pytest
import tokenizers
import torch
import transformers
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import shimkit
from support.resume import Job, assert_resumes, assert_survives_kills, dataset
from support.resume_transformers import arguments, run

WORDS = ["<pad>", "</s>", "yes", "no", *map(str, range(110))]


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
    )


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=1, attention_dropout=0.5, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def options(job, launch):
    return arguments(job, launch, bf16=False, gradient_checkpointing=False, logging_strategy="no")


def first_tokens(inputs):
    return next(value for key, value in inputs.items() if key.endswith("input_ids")).tolist()


def train_sft(job, launch):
    rows = dataset(job).map(lambda row: {"text": f"{row['row']} yes no "}, remove_columns="row")
    config = SFTConfig(**options(job, launch))
    trainer = SFTTrainer(llama(), config, train_dataset=rows, processing_class=tokenizer())
    return run(trainer, launch, first_tokens)


def train_dpo(job, launch):
    answers = {"chosen": " yes ", "rejected": " no "}
    rows = dataset(job).map(lambda row: {"prompt": str(row["row"])} | answers, remove_columns="row")
    config = DPOConfig(**options(job, launch))
    trainer = DPOTrainer(
        llama(), llama(), args=config, train_dataset=rows, processing_class=tokenizer()
    )
    return run(trainer, launch, first_tokens)


def test_sft_has_the_right_rows_by_default():
    job = Job(accumulation=4, dispatch=True)
    assert_resumes(train_sft, job, weights=False, says=["Trainer will read and discard"])


@pytest.mark.parametrize("train", [train_sft, train_dpo])
def test_the_same_weights_with_exact_resume(train):
    shimkit.enable("exact-resume")
    assert_resumes(train, Job("shuffle", accumulation=4), weights=True)


def test_a_killed_job(tmp_path):
    shimkit.enable("exact-resume")
    assert_survives_kills(train_sft, Job("shuffle", ranks=2, dispatch=True), tmp_path)
