import sys
from typing import Any

from shimkit._streams.pipeline import is_a
from shimkit._streams.readers import streams_in
from shimkit.patching import Patch, Seen, Upstream, Window, warn_once

PATCH = Patch(
    "accelerate-split-twice",
    topic="rows",
    symptom="A stream that is already split by node loses half of its rows or more in "
    "Accelerator.prepare() or Trainer.",
    cause="accelerate takes each rank's part for the whole stream, and shares it out again.",
    cure="Warns, and says which split to remove.",
    window=Window("1.0.0", fault_is_older=True),
    warns_only=True,
    upstream="https://github.com/huggingface/accelerate/issues/3547",
    needs=("torch", "datasets"),
)


@PATCH.wraps("accelerate.data_loader", "prepare_data_loader")
def warn_of_second_split(upstream: Upstream, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = upstream(dataloader, *args, **kwargs)
    dataset = getattr(dataloader, "dataset", None)
    for split in filter(None, (stream._distributed for stream in streams_in(dataset))):
        is_dispatched = is_a(prepared, "DataLoaderDispatcher")
        is_shared_out = is_dispatched or getattr(prepared, "dataset", dataset) is not dataset
        if is_shared_out and _is_between_these_ranks(split.rank, split.world_size):
            warn_once(
                f"This stream is already split between {split.world_size} ranks, and accelerate "
                f"splits it again, so {1 - 1 / split.world_size:.0%} of its rows or more are never "
                "read. Remove the call to split_dataset_by_node(), and give accelerate or Trainer "
                "the whole stream: loader = accelerator.prepare(DataLoader(whole_stream)). Or keep "
                "that call, and do not prepare this loader."
            )
    return prepared


def _is_between_these_ranks(part: int, parts: int) -> bool:
    """A split between separate jobs, each of which then shares out its part, loses nothing."""
    state = sys.modules["accelerate.state"].PartialState()
    ranks_per_part, left_over = divmod(state.num_processes, parts)
    if parts < 2 or left_over:
        return False
    return part in (state.process_index // ranks_per_part, state.process_index % parts)


@PATCH.reproducer
def prepare_a_split_stream() -> Seen:
    from accelerate import Accelerator
    from datasets.distributed import split_dataset_by_node
    from torch.utils.data import DataLoader

    from shimkit._rigs.ranks import results_of, run_ranks
    from shimkit._rigs.shares import was_warned
    from shimkit._rigs.streams import ROWS, numbers, shimkit_warnings, source

    def read(rank: int) -> tuple[list[int], list[str]]:
        loader = DataLoader(split_dataset_by_node(source(4), rank, 2), batch_size=2)
        with shimkit_warnings() as warned:
            rows = numbers(Accelerator(cpu=True).prepare(loader))
        return rows, warned

    (first, warned), (second, _) = results_of(run_ranks(read))
    lost = ROWS - len({*first, *second})
    return was_warned(warned, f"{lost} of {ROWS} rows reach neither rank", is_harmed=lost > 0)
