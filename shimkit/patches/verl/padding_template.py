from typing import Any

from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "verl-padding-template",
    topic="metrics",
    symptom="Distillation dies with a bare AssertionError as soon as a batch needs padding.",
    cause="The short padding sample keeps the teacher tensors of the long sample it was cut from.",
    cure="Gives it blank teacher tensors of its own length.",
    window=Window("0.8.0", "0.9.0", fixed="0.9.1"),
)


@PATCH.wraps("verl.trainer.ppo.padding_utils", "construct_minimal_padding_template")
def fit_teacher_tensors(
    upstream: Upstream, source_td: Any, source_tag: Any, eos_token_id: int
) -> Any:
    sample, tag = upstream(source_td, source_tag, eos_token_id)
    length = len(sample["input_ids"])
    for name, blank in (("teacher_ids", eos_token_id), ("teacher_logprobs", 0)):
        tensor = sample.get(name)
        if tensor is not None and len(tensor) != length:
            sample[name] = tensor.new_full((length, *tensor.shape[1:]), blank)
    return sample, tag


@PATCH.reproducer
def make_a_padding_sample() -> Seen:
    from verl.trainer.ppo import padding_utils

    from shimkit._rigs import verl_samples
    from shimkit._rigs.reproducing import judge

    source = verl_samples.proto([0]).batch[0]
    sample, _ = padding_utils.construct_minimal_padding_template(source, {}, 0)
    tokens, rows = len(sample["input_ids"]), len(sample["teacher_logprobs"])
    text = f"a padding sample of {tokens} tokens has {rows} teacher rows"
    return judge(rows, healthy=tokens, faulty=rows == len(source["input_ids"]), text=text)
