"""A dispatched stream with few rows leaves some ranks a batch of no rows."""

from collections.abc import Iterator
from typing import Any

from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "accelerate-dispatch-padding",
    topic="metrics",
    symptom="Evaluating a stream that has fewer rows than half the ranks hangs, or aborts in the "
    "gather.",
    cause="DataLoaderDispatcher pads the last batch with one copy of the first rows, which is too "
    "few to give each rank a row.",
    cure="Repeats those rows until there are enough. gather_for_metrics cuts them as usual.",
    window=Window("1.0.0", fault_is_older=True),
    needs=("torch",),
)


@PATCH.wraps("accelerate.data_loader", "DataLoaderDispatcher.__iter__")
def _pad_for_every_rank(upstream: Upstream, self: Any) -> Any:
    if self._drop_last or self.state.num_processes < 3:  # With two ranks, one row is enough.
        return upstream(self)
    return _with_enough_padding(self, upstream(self))


def _with_enough_padding(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    from accelerate.utils import concatenate, find_batch_size

    ranks = loader.state.num_processes

    def set_padding_aside(slice_rows: Upstream, batch: Any, *args: Any, **kwargs: Any) -> Any:
        is_too_short = 2 * find_batch_size(batch) < ranks
        return slice_rows(concatenate([batch] * ranks) if is_too_short else batch, *args, **kwargs)

    # A pass's first slice is the rows that it sets aside.
    with temporarily(loader, "slice_fn", set_padding_aside, once=True, patch=PATCH):
        yield from batches


@PATCH.reproducer
def _dispatch_1_row_to_3_ranks() -> Seen:
    from shimkit._rigs.gathering import Numbers, gather_on_ranks
    from shimkit._rigs.reproducing import judge

    sizes = gather_on_ranks(
        3, Numbers(1), lambda accelerator, rows: accelerator.gather(rows.new_tensor([len(rows)]))
    )
    text = f"from a stream of 1 row, three ranks get batches of {sizes} rows"
    return judge(sizes, healthy=[1, 1, 1], faulty=sizes == [1, 1, 0], text=text)
