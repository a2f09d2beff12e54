"""Tells a patch that a stream is about to be read, and by how many DataLoader workers."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from shimkit._core.patch import Patch, Upstream
from shimkit._streams.pipeline import MODULE, State, is_a, worker_info
from shimkit._streams.steps import PREPARE

STATEFUL_LOADERS = "torchdata.stateful_dataloader.stateful_dataloader"
LOST_POSITION = "shimkit/datasets-state-in-workers/0"
_WRAPPERS_DEEP = 4


class Reading(NamedTuple):
    dataset: Any
    workers: int
    by_loader: bool  # Or else directly, which may be no more than a look at the first row.


def streams_in(dataset: Any, depth: int = _WRAPPERS_DEEP) -> list[Any]:
    """Return the `datasets` streams that a DataLoader's dataset is, or holds in its attributes."""
    module = sys.modules.get(MODULE)
    if module is None or not is_a(dataset, "IterableDataset"):  # torch's class has that name too.
        return []
    # A subclass may be a shell around the real stream.
    if isinstance(dataset, module.IterableDataset) and hasattr(dataset, "_distributed"):
        return [dataset]
    held = []
    for value in getattr(dataset, "__dict__", {}).values() if depth else ():
        is_dict = type(value) is dict or is_a(value, "IterableDatasetDict")
        items = value.values() if is_dict else value
        if not is_dict and type(value) not in (list, tuple):
            held.append(value)
        elif is_a(next(iter(items), None), "IterableDataset"):  # And not a million rows.
            held.extend(items)
    return [stream for each in held for stream in streams_in(each, depth - 1)]


def drop_lost_positions(dataset: Any) -> None:
    """Forget loaded states that were saved behind workers, for a job that finds its own place."""
    for stream in streams_in(dataset):
        if LOST_POSITION in (stream._starting_state_dict or ()):
            stream._starting_state_dict = None


def stream_states_in(loader_state: Any) -> list[State]:
    """Return each worker's part of a StatefulDataLoader's state, if they are those of streams."""
    if not isinstance(loader_state, dict):
        return []
    workers = (loader_state.get("_snapshot") or {}).get("_worker_snapshots", {}).values()
    states: list[Any] = [(each or {}).get("dataset_state") for each in workers or [loader_state]]
    are_streams = all(isinstance(each, dict) and "examples_iterable" in each for each in states)
    return states if are_streams else []


def before_reading(patch: Patch, check: Callable[[Reading], None]) -> None:
    """Declare the wrappers that call `check` at the start of each pass.

    It runs before the workers are forked, so that a warning comes once and in the main process. For
    workers that outlive a pass, or a stream hidden in a wrapper, it also runs in the first worker.
    """

    @patch.wraps("torch.utils.data.dataloader", "_BaseDataLoaderIter.__init__")
    def before_loading(upstream: Upstream, self: Any, loader: Any) -> Any:
        for stream in streams_in(loader.dataset):
            check(Reading(stream, loader.num_workers, by_loader=True))
        return upstream(self, loader)

    @patch.wraps(MODULE, PREPARE)
    def before_pass(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
        is_being_built = not hasattr(self, "_state_dict")
        pipeline, worker = upstream(self, *args, **kwargs), worker_info()
        if not is_being_built and not (worker and worker.id):
            check(Reading(self, worker.num_workers if worker else 0, by_loader=bool(worker)))
        return pipeline
