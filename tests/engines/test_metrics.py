"""TRL's logged loss under DeepSpeed's sequence parallelism, on real Gloo ranks."""

import accelerate
import datasets
import pytest
import torch
import transformers
import trl

from shimkit._rigs import tiny_llama, trl_trainers
from support import engines
from support.padding import on_ranks
from support.patches import switched

SFTTrainer, Llama = trl.SFTTrainer, transformers.LlamaForCausalLM  # Imported before the fork.
LENGTH = 8


def logged_loss(prompt_lengths):
    """Train on one sample a step. Each of the two ranks holds half of its tokens."""
    engines.let_accelerate_use_deepspeed()
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=tiny_llama.VOCABULARY, num_hidden_layers=1, initializer_range=1.0, **shape
    )
    ids = list(range(2, 2 + LENGTH))
    rows = [{"input_ids": ids, "labels": [-100] * each + ids[each:]} for each in prompt_lengths]

    positions = torch.arange(LENGTH)[None]

    def collate(rows):
        return transformers.default_data_collator(rows) | {"position_ids": positions}

    handler = accelerate.utils.DeepSpeedSequenceParallelConfig(
        sp_seq_length_is_variable=True, sp_attn_implementation="sdpa"
    )
    options = tiny_llama.options(
        use_cpu=False,
        optim="adamw_torch",
        max_steps=len(rows),
        logging_steps=len(rows),
        deepspeed=engines.zero(2),
        parallelism_config=accelerate.ParallelismConfig(
            sp_backend="deepspeed", sp_size=2, sp_handler=handler
        ),
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    table, tokenizer = datasets.Dataset.from_list(rows), trl_trainers.tokenizer()
    trainer = SFTTrainer(Llama(config), trl.SFTConfig(**options), collate, table, None, tokenizer)
    trainer.train()
    assert trainer.args.world_size == 2
    return trainer.state.log_history[0]["loss"]


def test_a_loss_is_absent_only_if_the_whole_group_has_no_label():
    # With a prompt of 6 tokens, the first rank's half has no label.
    healthy = [1, 6, 2, 7]
    with switched(off=["all"]):
        unpatched = on_ranks(lambda _: logged_loss(healthy))
    assert on_ranks(lambda _: logged_loss(healthy)) == unpatched
    assert on_ranks(lambda _: logged_loss([*healthy, LENGTH, LENGTH])) == pytest.approx(unpatched)
