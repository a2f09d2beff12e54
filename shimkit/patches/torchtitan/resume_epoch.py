from typing import Any

from shimkit._streams.epochs import advance_epoch
from shimkit._streams.loader_passes import is_stream
from shimkit.patches.torchtitan._datasets import TEXT_DATASETS
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "torchtitan-resume-epoch",
    topic="resume",
    symptom="A job that is resumed after its stream has re-looped starts the data over.",
    cause="The dataset loads the stream's state without its epoch, so datasets ignores it.",
    cure="Sets the state's epoch on the stream.",
    window=Window("0.1.0", "0.2.2", fixed="0.3.0", fault_is_older=True),
    upstream="https://github.com/pytorch/torchtitan/issues/1357",
    needs=("datasets", "torch", "torchdata"),
    modules_vary=True,
)


def take_the_epoch(upstream: Upstream, self: Any, state_dict: dict[str, Any]) -> Any:
    if is_stream(self._data) and (epoch := (state_dict.get("data") or {}).get("epoch")):
        advance_epoch(self._data, epoch)
    return upstream(self, state_dict)


for _module, _dataset in TEXT_DATASETS:
    PATCH.wraps(_module, f"{_dataset}.load_state_dict")(take_the_epoch)


@PATCH.reproducer
def resume_in_the_second_pass() -> Seen:
    from shimkit._rigs.torchtitan_resume import resume_loader

    whole, resumed = resume_loader(saved_at=15)
    verb = "with" if resumed == whole else "without"
    return Seen(resumed != whole, f"resumed in its second pass, it goes on {verb} the right tokens")
