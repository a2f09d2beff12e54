"""TRL's trainers as trainers of the resume oracle. The model is a one-layer Llama."""

import datasets
import tokenizers
import torch
import transformers
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from support.resume import dataset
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
    rows = dataset(job)
    rows = datasets.Dataset.from_list(rows) if job.data == "table" else rows
    rows = rows.map(lambda row: {"text": f"{row['row']} yes no "}, remove_columns="row")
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


def train_grpo(job, launch):
    def reward(completion_ids, **_):
        return [float(ids[0]) for ids in completion_ids]

    rows = dataset(job).map(lambda row: {"prompt": str(row["row"])}, remove_columns="row")
    sizes = {"num_generations": 2, "max_completion_length": 2}
    sizes["per_device_train_batch_size"] = 2 * job.loader_options["batch_size"]
    config = GRPOConfig(**options(job, launch) | sizes)
    trainer = GRPOTrainer(llama(), reward, config, train_dataset=rows, processing_class=tokenizer())
    return run(trainer, launch, lambda inputs: [row["prompt"] for row in inputs])
