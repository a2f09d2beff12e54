"""gather_for_metrics keeps the rows that fill up the last batch of a stream.

Where a stream is not dispatched, every rank reads all of it and keeps its slice of each step. So
each rank can count the rows, and knows the padding without asking its peers.
"""

import copy
import itertools
import math
import mmap
import operator
import weakref
from collections.abc import Iterator
from typing import Any

from shimkit._metrics import padding
from shimkit.patching import Patch, Seen, Upstream, Window

_LOADERS = "accelerate.data_loader"
_MAX_WORKERS = 512
_STILL_READING = -1

PATCH = Patch(
    "accelerate-stream-padding",
    topic="metrics",
    symptom="With dispatch_batches=False, gather_for_metrics and Trainer.evaluate count 24 rows "
    "for a stream of 18.",
    cause="IterableDatasetShard repeats rows to fill its last batches, and does not say how many.",
    cure="Counts the stream's rows, and cuts the repeated ones from what gather_for_metrics "
    "returns, if that has one entry a row. The batches stay as they are.",
    window=Window("1.0.0", fault_is_older=True),
    upstream="https://github.com/huggingface/accelerate/issues/3013",
    needs=("torch",),
)

# By shard: how many rows each loader worker has found, in memory that forked workers share.
_row_counts: weakref.WeakKeyDictionary[Any, memoryview] = weakref.WeakKeyDictionary()
# By loader: the batches drawn since a gather. With two, the program may be reading ahead, so that
# what it gathers is not the loader's current batch. The count then stays up for the whole pass.
_ungathered: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


@PATCH.wraps(_LOADERS, "IterableDatasetShard.__init__")
def _make_room_for_counts(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> None:
    upstream(self, *args, **kwargs)
    if _is_shard(self) and self.batch_size and not self.drop_last:
        _row_counts[self] = memoryview(mmap.mmap(-1, 8 * _MAX_WORKERS)).cast("q")


@PATCH.wraps(_LOADERS, "IterableDatasetShard.__iter__")
def _count_rows(upstream: Upstream, self: Any) -> Any:
    import wrapt
    from torch.utils.data import get_worker_info

    worker = getattr(get_worker_info(), "id", 0)
    counts = _row_counts.get(self) if _is_shard(self) else None
    if counts is None or worker >= _MAX_WORKERS:
        return upstream(self)

    class Counted(wrapt.ObjectProxy):  # type: ignore[type-arg]
        def __iter__(self) -> Iterator[Any]:
            numbers = itertools.count()  # With zip and map, no Python frame is added to a row.
            rows = map(operator.itemgetter(0), zip(self.__wrapped__, numbers, strict=False))
            return itertools.chain(rows, note_end(numbers))

    def note_end(numbers: Iterator[int]) -> Iterator[Any]:
        counts[worker] = next(numbers)
        yield from ()

    counts[worker] = _STILL_READING
    shard = copy.copy(self)
    shard.dataset = Counted(self.dataset)
    return upstream(shard)


@PATCH.wraps(_LOADERS, "DataLoaderShard.__iter__")
def _follow_batches(upstream: Upstream, self: Any) -> Any:
    counts = _row_counts.get(self.dataset) if _is_shard(self.dataset) else None
    return upstream(self) if counts is None else _noting_padding(self, upstream(self), counts)


def _is_shard(dataset: Any) -> bool:
    from accelerate.data_loader import IterableDatasetShard

    return type(dataset) is IterableDatasetShard  # A subclass may pad in its own way.


def _noting_padding(loader: Any, batches: Iterator[Any], counts: memoryview) -> Iterator[Any]:
    from accelerate import PartialState

    shard, workers = loader.dataset, max(loader.num_workers, 1)
    rows = shard.batch_size * (1 if shard.split_batches else shard.num_processes)
    # A loaded state, or `in_order=False`, hides which of several workers a batch is from.
    is_in_turn = getattr(loader, "in_order", True) and not loader.use_stateful_dataloader
    # With fewer shares than ranks, model-parallel ranks gather the same rows.
    is_known = (workers == 1 or is_in_turn) and shard.num_processes == PartialState().num_processes
    _ungathered[loader] = 0
    try:
        for index, batch in enumerate(batches, loader.skip_batches):
            if workers == 1:
                real_rows = max(counts[0], 0) % rows if loader.end_of_dataloader else 0
            else:
                real_rows = _rows_in_short_step(counts[:workers].tolist(), rows, index)
            if is_known and real_rows:
                padding.of_streams[loader] = padding.Padding(real_rows, rows)
            _ungathered[loader] += 1
            yield batch
            padding.of_streams.pop(loader, None)
    finally:
        padding.of_streams.pop(loader, None)


def _rows_in_short_step(counts: list[int], rows: int, index: int) -> int:
    """Return the real rows of step `index` if it is a worker's last and is padded, and else 0.

    The workers take turns, and one that has ended is passed over.
    """
    steps = [math.inf if count == _STILL_READING else -(-count // rows) for count in counts]
    for worker, own in enumerate(steps):
        if 0 < own < math.inf:
            earlier = [min(each, own - (other >= worker)) for other, each in enumerate(steps)]
            if sum(earlier) == index:
                return counts[worker] % rows
    return 0


@PATCH.wraps("accelerate.accelerator", "Accelerator.gather_for_metrics")
def _cut_padding(
    upstream: Upstream, self: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    gathered = upstream(self, input_data, use_gather_object)
    loader = self.gradient_state.active_dataloader
    if loader not in _ungathered or _ungathered[loader] > 1:
        return gathered
    _ungathered[loader] = 0
    step = padding.of_streams.get(loader)
    if not step or padding.gathered_rows(input_data, use_gather_object) != loader.batch_size:
        return gathered
    if padding.is_gathered_as_objects(input_data, use_gather_object):
        return gathered[: step.real_rows]
    from accelerate.utils import recursively_apply

    return recursively_apply(lambda tensor: tensor[: step.real_rows], gathered)


@PATCH.reproducer
def _gather_a_stream_of_3_rows() -> Seen:
    from shimkit._rigs.gathering import Numbers, gather_on_ranks
    from shimkit._rigs.reproducing import judge

    rows = gather_on_ranks(2, Numbers(3), dispatch_batches=False)
    text = f"two ranks gather the rows {rows} from a stream of 3"
    return judge(rows, healthy=[0, 1, 2], faulty=rows == [0, 1, 2, 0], text=text)
