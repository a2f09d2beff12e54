"""gather_for_metrics cuts the last batch by the length of the dataset, not of the sampler."""

from typing import Any

from shimkit._metrics import padding
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "accelerate-sampler-padding",
    topic="metrics",
    symptom="With a sampler that takes a part of the dataset, such as a validation split, "
    "gather_for_metrics drops real rows of the last batch, or keeps repeated ones.",
    cause="The number of real rows in the last batch is worked out from the dataset's length.",
    cure="Works it out from the sampler's length, for what has one entry a row.",
    window=Window("1.0.0", fault_is_older=True),
    needs=("torch",),
)


@PATCH.wraps("accelerate.accelerator", "Accelerator.gather_for_metrics")
def _go_by_the_sampler(
    upstream: Upstream, self: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    loader, ranks = self.gradient_state.active_dataloader, self.num_processes
    if (last := _miscounted_batch(loader, ranks)) is None:
        return upstream(self, input_data, use_gather_object)
    # One process pads no batch, but the Trainer repeats its loss as for a full one.
    per_row = (last.rows // ranks,) if ranks > 1 else (last.real_rows, last.rows)
    remainder = loader.remainder
    if padding.gathered_rows(input_data, use_gather_object) in per_row:
        loader.remainder = last.real_rows
    try:
        return upstream(self, input_data, use_gather_object)
    finally:
        loader.remainder = remainder


def _miscounted_batch(loader: Any, ranks: int) -> padding.Padding | None:
    """Describe the current batch if upstream goes by the dataset's length, and that is wrong."""
    from accelerate.data_loader import DataLoaderShard

    if not (isinstance(loader, DataLoaderShard) and loader.end_of_dataloader):
        return None
    last = padding.last_sampled_batch(loader, ranks)
    if last is None:
        return None
    if loader.remainder != len(loader.dataset) % last.rows:  # The program has told it better.
        return None
    is_right = loader.remainder == last.real_rows % last.rows or (ranks, loader.remainder) == (1, 0)
    return None if is_right else last


@PATCH.reproducer
def _gather_4_rows_of_5() -> Seen:
    from shimkit._rigs.gathering import gather_on_ranks
    from shimkit._rigs.reproducing import judge

    rows = gather_on_ranks(2, range(5), sampler=range(4))
    text = f"two ranks gather the rows {rows} with a sampler of 4 rows in 5"
    return judge(rows, healthy=[0, 1, 2, 3], faulty=rows == [0], text=text)
