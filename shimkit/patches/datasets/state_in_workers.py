import weakref
from collections.abc import Callable
from typing import Any, TypedDict

from shimkit._streams.checkpoint import KEEP_STATES, keep_marks
from shimkit._streams.pipeline import MODULE, State, at_start, since_oldest, worker_info
from shimkit._streams.readers import (
    LOST_POSITION,
    STATEFUL_LOADERS,
    drop_lost_positions,
    streams_in,
)
from shimkit._streams.side_table import SideTable
from shimkit.patching import Patch, Seen, Upstream, warn_once

PATCH = Patch(
    "datasets-state-in-workers",
    topic="resume",
    symptom="While a DataLoader's workers read a stream, its state_dict() says zero, and a resume "
    "from that starts the epoch over in silence.",
    cause="Each worker reads a copy of the stream, and keeps its position to itself.",
    cure="Warns on saving such a state, and raises on reading from it. Also raises if several "
    "workers would each take one loaded position for their own.",
    window=since_oldest(),
    needs=("torch",),
)

_LOADERS = "torch.utils.data.dataloader"
_REMEDY = (
    "Use torchdata's StatefulDataLoader in place of DataLoader, and save and load the loader's "
    "state_dict() in place of the stream's."
)


class LostPosition(TypedDict):
    batches: int
    epoch: int


class _Progress:
    """How far a loader's workers have come in a stream, in a pass that has not ended."""

    batches = epoch = 0
    is_stateful = False
    iterator: Callable[[], object] = type(None)

    @property
    def is_in_mid_pass(self) -> bool:
        return self.batches > (self.iterator() is None)  # One batch, and dropped: that was a peek.


_progress = SideTable(_Progress)  # By the stream.
_streams_of: SideTable[list[Any]] = SideTable(list)  # By the loader's iterator.

keep_marks(PATCH, lambda step: False, LostPosition)


@PATCH.wraps(_LOADERS, "_BaseDataLoaderIter.__init__")
def start_loading(upstream: Upstream, self: Any, loader: Any) -> Any:
    streams = streams_in(loader.dataset)
    if getattr(loader, "next_iter_state", None):  # The loader has a state of its own.
        drop_lost_positions(loader.dataset)
    elif streams:
        self._shutdown = True  # For the destructor, if this raises. Workers have not started.
        for stream in streams:
            _refuse_unusable_state(stream, loader.num_workers)
    if streams and loader.num_workers:
        _streams_of[self].extend(streams)
    return upstream(self, loader)


@PATCH.wraps("accelerate.data_loader", "skip_first_batches")
def let_the_job_skip(upstream: Upstream, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    drop_lost_positions(getattr(dataloader, "dataset", None))
    return upstream(dataloader, *args, **kwargs)


@PATCH.wraps(_LOADERS, "_MultiProcessingDataLoaderIter._next_data")
@PATCH.wraps(STATEFUL_LOADERS, "_StatefulMultiProcessingDataLoaderIter._next_data")
def count_batch(upstream: Upstream, self: Any) -> Any:
    streams = _streams_of.get(self) or ()
    try:
        batch = upstream(self)
    except StopIteration:
        for stream in streams:
            _progress[stream].batches = 0
        raise
    for stream in streams:
        progress = _progress[stream]
        progress.batches, progress.epoch = self._num_yielded + 1, stream.epoch
        progress.iterator, progress.is_stateful = weakref.ref(self), hasattr(self, "state_dict")
    return batch


@PATCH.wraps(MODULE, "IterableDataset.__iter__")
@PATCH.wraps(MODULE, "IterableDataset.iter")
def start_reading(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    _refuse_unusable_state(self, workers=0)
    _progress[self].batches = 0
    return upstream(self, *args, **kwargs)


@PATCH.wraps(MODULE, "IterableDataset.state_dict", inside=(PATCH.id,), outside=KEEP_STATES)
def mark_lost_position(upstream: Upstream, self: Any) -> Any:
    state, progress = upstream(self), _progress[self]
    if worker_info() or not progress.is_in_mid_pass or progress.epoch != self.epoch:
        return state
    if not progress.is_stateful:  # Or the job may well be saving the loader's state too.
        warn_once(
            "This stream is being read by DataLoader workers, so its state_dict() does not hold "
            f"their position, and {PATCH.id} will refuse to resume this epoch from it. {_REMEDY}"
        )
    return state | {LOST_POSITION: LostPosition(batches=progress.batches, epoch=progress.epoch)}


def _refuse_unusable_state(stream: Any, workers: int) -> None:
    state: State = stream._starting_state_dict or {}
    if (lost := state.get(LOST_POSITION)) and lost["epoch"] >= stream.epoch:
        raise ValueError(
            f"The stream's loaded state was saved while DataLoader workers were {lost['batches']} "
            f"batches into epoch {lost['epoch']}, and does not hold their position, so {PATCH.id} "
            "refuses it. To go on, do not load it: set that epoch, and read and discard that many "
            f"batches, with the same workers and batch size. For later checkpoints: {_REMEDY}"
        )
    is_used = state and state["epoch"] == stream.epoch and not at_start(state)
    if is_used and workers > 1 and stream.num_shards > 1:
        raise ValueError(
            f"Each of {workers} DataLoader workers would take the stream's one loaded position for "
            f"its own, and rows would be lost and repeated, so {PATCH.id} refuses it. Finish this "
            f"epoch with num_workers=0. For later checkpoints: {_REMEDY}"
        )


@PATCH.reproducer
def save_the_stream_behind_two_workers() -> Seen:
    import itertools

    from torch.utils.data import DataLoader

    from shimkit._rigs.streams import ROWS, compare, numbers, shimkit_warnings, source

    first, resumed = source(2), source(2)
    loader = DataLoader(first, num_workers=2, multiprocessing_context="fork")
    before = numbers(itertools.islice(loader, 4))
    with shimkit_warnings():
        resumed.load_state_dict(first.state_dict())
    try:
        return compare(before, numbers(resumed), list(range(ROWS)))
    except ValueError as error:
        if PATCH.id not in str(error):
            raise
        return Seen(False, "ValueError: the state does not hold the workers' position")
