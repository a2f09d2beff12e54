"""TRL's preference and online trainers, on a model whose completions are known beforehand.

The model's next token depends on the last one alone. Word n is followed by n - 1, down to the end
of text, but for `ENDLESS`, which repeats until it is truncated and so masked.
"""

import functools
import os

import datasets
import torch
import trl
from packaging.version import Version

from shimkit._rigs import tiny_llama, trl_trainers

RELEASE = Version(trl.__version__).release
ENDLESS = 15
MAX_LENGTH = 6


def following(word):
    return word if word == ENDLESS else word - 1


def chain_model(sharpness=1.0):
    model, size = tiny_llama.model(), tiny_llama.VOCABULARY
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(size))
        model.lm_head.weight.zero_()
        for word in range(2, size):
            model.lm_head.weight[following(word), word] = sharpness * (0.3 + word / 10)
    return model


@functools.cache
def log_probs(sharpness=1.0):
    """Line n has the log-probabilities of the word after word n."""
    with torch.no_grad():
        words = torch.arange(tiny_llama.VOCABULARY)[:, None]
        return chain_model(sharpness)(words).logits[:, 0].log_softmax(-1)


def entropy_after(word):
    return -float(log_probs()[word].exp() @ log_probs()[word])


def log_ratio_after(word):
    """Of the policy to the reference, for the word that follows."""
    return float((log_probs() - log_probs(0.5))[word, following(word)])


def contexts(prompt):
    """Return the word before each token of the completion that is trained on."""
    return [] if prompt == ENDLESS else list(range(prompt, 1, -1))


def _build(name, rows, options, trainer_class=None, **arguments):
    reference = "reference"
    if os.environ.get("RANK", "0") == "0" and not os.path.exists(reference):
        chain_model(0.5).save_pretrained(reference)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    model = chain_model()
    model.config._name_or_path = reference
    table = datasets.Dataset.from_list(rows)
    return (trainer_class or getattr(trl, f"{name}Trainer"))(
        model=model,
        args=getattr(trl, f"{name}Config")(**tiny_llama.options(**options)),
        train_dataset=table,
        eval_dataset=table,
        processing_class=trl_trainers.tokenizer(),
        **arguments,
    )


def online(name, prompts, trainer_class=None, **options):
    """GRPO or RLOO, with two equal completions a prompt, of which the second is rewarded."""

    def reward(completions, **_):
        return [float(index % 2) for index in range(len(completions))]

    defaults = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "num_generations": 2,
        "max_completion_length": MAX_LENGTH,
        "mask_truncated_completions": True,
        "shuffle_dataset": False,
        "top_k": 1,
        "beta": 0.1,
    }
    rows = [{"prompt": str(prompt)} for prompt in prompts]
    return _build(name, rows, defaults | options, trainer_class, reward_funcs=reward)


def preference(name, prompts, **options):
    """DPO or KTO. The prompt of `ENDLESS` is so long that truncation leaves no completion."""

    def text(prompt):
        return " ".join([str(prompt)] * (MAX_LENGTH + 1 if prompt == ENDLESS else 1))

    if name == "DPO":
        rows = [{"prompt": text(each), "chosen": " 2", "rejected": " 3 4"} for each in prompts]
        options |= {"truncation_mode": "keep_start"}
    else:
        pairs = enumerate(prompts)
        rows = [
            {"prompt": text(each), "completion": " 2", "label": i % 2 == 0} for i, each in pairs
        ]
    # The trainer would drop such rows as it prepares its data, so only its collator is told.
    trainer = _build(name, rows, options | {"max_length": 99}, ref_model=chain_model(0.5))
    trainer.train_dataset = trainer.eval_dataset  # KTO has shuffled the other.
    trainer.max_length = trainer.data_collator.max_length = MAX_LENGTH
    return tiny_llama.in_order(trainer)
