from typing import Any

from shimkit._streams.pipeline import MODULE, at_start
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "datasets-worker-resume",
    topic="resume",
    symptom="With DataLoader workers, resuming a concatenated stream (from 5.1.0, also a shuffled "
    "one) raises IndexError.",
    cause="A worker first loads its state into the whole pipeline, which has another shape than "
    "its own share.",
    cure="Keeps the state back until the pipeline has been split between the workers.",
    window=Window("4.6.0"),
    needs=("torch", "torchdata"),
)

_ABOUT_TO_SPLIT = "_shimkit_about_to_split"


@PATCH.wraps(MODULE, "IterableDataset._iter_pytorch")
def announce_split(upstream: Upstream, self: Any) -> Any:
    vars(self)[_ABOUT_TO_SPLIT] = True
    return upstream(self)


@PATCH.wraps(MODULE, "IterableDataset._prepare_ex_iterable_for_iteration")
def hold_state_back(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not vars(self).pop(_ABOUT_TO_SPLIT, False):
        return upstream(self, *args, **kwargs)
    state, self._starting_state_dict = self._starting_state_dict, None
    try:
        return upstream(self, *args, **kwargs)
    finally:
        # A worker saved before its first row has the whole pipeline's shape, and nothing to load.
        self._starting_state_dict = None if at_start(state) else state


@PATCH.reproducer
def resume_two_workers() -> Seen:
    import datasets

    from shimkit._rigs.reproducing import crash_or
    from shimkit._rigs.streams import loader, resume, source

    def build() -> Any:
        halves = [source(2).shard(2, index) for index in range(2)]
        return loader(datasets.concatenate_datasets(halves), workers=2)

    return crash_or(lambda: resume(build, cuts=[4]), IndexError, "_inner_load_state_dict")
