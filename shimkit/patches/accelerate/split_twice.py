import copy
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from shimkit._streams.job import Job, this_job
from shimkit._streams.mended_pass import Pass, track_passes
from shimkit._streams.pipeline import shallow_copy
from shimkit._streams.readers import streams_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "accelerate-split-twice",
    topic="rows",
    symptom="A stream that is already split by node loses half of its rows or more in "
    "Accelerator.prepare() or Trainer.",
    cause="accelerate takes each rank's part for the whole stream, and shares it out again.",
    cure="Drops the first split, if it is between this job's ranks. To tell, each rank waits in "
    "prepare() until the others have put their splits in the process group's store.",
    window=Window("1.0.0", fault_is_older=True),
    upstream="https://github.com/huggingface/accelerate/issues/3547",
    needs=("torch", "datasets"),
)

# These take back a split that they have kept themselves, with what they changed for it.
_KEEP_SPLITS = ("datasets-concatenation-split", "datasets-interleaving-split")
# Plain data on upstream's record of what is left of the split, which every derived dataset copies.
_DROPPED = "dropped_by_shimkit"
_PARAMETERS = ("device", "num_processes", "process_index", "split_batches", "put_on_device")


class _Split(NamedTuple):
    part: int
    parts: int


@PATCH.wraps("accelerate.data_loader", "prepare_data_loader", inside=_KEEP_SPLITS)
def drop_first_split(upstream: Upstream, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    dataset = getattr(dataloader, "dataset", None)
    streams = [each for each in streams_in(dataset) if each._distributed]
    options = (
        dict(zip((*_PARAMETERS, "rng_types", "dispatch_batches"), args, strict=False)) | kwargs
    )
    for stream in streams if streams and _will_share_out(options) else ():
        split = _Split(stream._distributed.rank, stream._distributed.world_size)
        if hasattr(stream._distributed, _DROPPED) or (kept := _between_jobs(split)) == split:
            continue
        if stream is dataset:  # The job may go on reading its own. set_epoch() reaches both.
            dataloader = copy.copy(dataloader)
            vars(dataloader)["dataset"] = stream = shallow_copy(stream)
        between_jobs = shallow_copy(stream._distributed, rank=kept.part, world_size=kept.parts)
        setattr(between_jobs, _DROPPED, tuple(split))
        stream._distributed = between_jobs
        stream._prepare_ex_iterable_for_iteration()  # For a state of the new shape.
    return upstream(dataloader, *args, **kwargs)


def finish_an_old_epoch(make_pipeline: Callable[[], Any], this_pass: Pass) -> Any:
    """A position that was saved under both splits would mean other rows under one."""
    dataset, kept = this_pass.dataset, this_pass.dataset._distributed
    if not hasattr(kept, _DROPPED) or this_pass.may_mend(PATCH):
        return make_pipeline()
    part, parts = getattr(kept, _DROPPED)
    try:
        dataset._distributed = shallow_copy(kept, rank=part, world_size=parts)
        return make_pipeline()
    finally:
        dataset._distributed = kept


track_passes(PATCH, lambda step: False, finish_an_old_epoch)


def _will_share_out(options: dict[str, Any]) -> bool:
    dispatches = options.get("dispatch_batches")
    dispatches = options.get("put_on_device") if dispatches is None else dispatches
    return _state().num_processes > 1 and bool(dispatches or options.get("num_processes") != 1)


def _between_jobs(split: _Split) -> _Split:
    """Return what is left of a split without the part of it that is between this job's ranks."""
    ours = sorted(_parts_of_this_job(split)) if split.parts > 1 else [split.part]
    count, stride = len(ours), split.parts // len(ours)
    if split.parts % count == 0:
        if ours[0] % count == 0 and ours[-1] - ours[0] == count - 1:
            return _Split(ours[0] // count, stride)
        if ours == list(range(ours[0], split.parts, stride)):
            return _Split(ours[0], stride)
    raise ValueError(
        f"This job's ranks have the parts {ours} of a stream that is split in {split.parts}, and "
        f"accelerate would split each again, so most rows would be lost. {PATCH.id} cannot undo "
        "that. Split the stream only between jobs, or do not prepare this loader."
    )


def _parts_of_this_job(split: _Split) -> set[int]:
    if (job := this_job()) and (parts := job.gather("split", split.part)):
        return parts
    # Without word from the others, go by whether the split looks like one by rank.
    job = Job(None, _state().process_index, _state().num_processes)
    return set(range(split.parts)) if job.has_part(*split) else {split.part}


def _state() -> Any:
    return sys.modules["accelerate.state"].PartialState()


@PATCH.reproducer
def prepare_a_split_stream() -> Seen:
    from accelerate import Accelerator
    from datasets.distributed import split_dataset_by_node
    from torch.utils.data import DataLoader

    from shimkit._rigs.ranks import results_of, run_ranks
    from shimkit._rigs.shares import count_rows
    from shimkit._rigs.streams import ROWS, numbers, source

    def read(rank: int) -> list[int]:
        loader = DataLoader(split_dataset_by_node(source(4), rank, 2), batch_size=2)
        return numbers(Accelerator(cpu=True).prepare(loader))

    return count_rows(results_of(run_ranks(read)), ROWS)
