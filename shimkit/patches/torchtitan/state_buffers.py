from typing import Any

from shimkit.patches.torchtitan._datasets import TEXT_DATASETS
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "torchtitan-state-buffers",
    topic="resume",
    symptom="With loader workers, a resume can train on a document twice.",
    cause="The state holds the dataset's own token buffer. A worker adds the next document to that "
    "while the state is still waiting to be sent.",
    cure="Puts a copy of the buffer in the state.",
    window=Window("0.1.0", "0.3.0", fixed="0.4.0", fault_is_older=True),
    needs=("datasets", "torch", "torchdata"),
    modules_vary=True,
)


@PATCH.wraps("torchtitan.hf_datasets.text_datasets", "ChatDataset.state_dict", optional=True)
def copy_the_buffers(upstream: Upstream, self: Any) -> dict[str, Any]:
    return {key: list(v) if isinstance(v, list) else v for key, v in upstream(self).items()}


for _module, _dataset in TEXT_DATASETS:
    PATCH.wraps(_module, f"{_dataset}.state_dict")(copy_the_buffers)


@PATCH.reproducer
def read_on_after_a_save() -> Seen:
    from shimkit._rigs.torchtitan_resume import tokens_added_to_a_state

    added = tokens_added_to_a_state()
    return Seen(added > 0, f"reading on adds {added} tokens to a state that was taken before")
