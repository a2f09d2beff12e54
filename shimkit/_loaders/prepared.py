"""A loader that accelerate has prepared, for its own loops and for transformers' `Trainer`."""

import math
import sys
from typing import Any

from shimkit._loaders.position import Layout, Place, Position
from shimkit._loaders.protocols import batch_size_of, reads_a_stream
from shimkit._loaders.sources import ReplaySource, SamplerSource
from shimkit._loaders.splits import split_of
from shimkit._loaders.tracker import track

MODULE = "accelerate.data_loader"


def base_of(loader: Any) -> Any:
    """Return torch's or torchdata's loader, which does the reading."""
    return getattr(loader, "base_dataloader", loader)


def is_dispatched(loader: Any) -> bool:
    return hasattr(loader, "slice_fn")


def place_of(loader: Any, accumulation: int = 1) -> Place:
    states = sys.modules["accelerate.state"]
    process, base = states.PartialState(), base_of(loader)
    settings = states.AcceleratorState._shared_state
    mesh = settings.get("ds_device_mesh") or settings.get("device_mesh")
    # These peers are next to each other, and accelerate gives them the same batches.
    peers = math.prod(mesh[n].size() for n in ("tp", "cp") if mesh and n in mesh.mesh_dim_names)
    rank, ranks = process.process_index // peers, process.num_processes // peers
    split = "dispatch" if is_dispatched(loader) else split_of(base.dataset, rank, ranks)
    layout = Layout(ranks, base.num_workers, batch_size_of(base), int(accumulation), split)
    return Place(process.process_index, rank, layout)


def batches_per_step(loader: Any) -> int:
    """Return the batches that the reading rank takes for one batch of each rank."""
    shares_out = is_dispatched(loader) and not loader.split_batches
    return (
        int(loader.state.num_processes)
        if shares_out and not getattr(loader, "submesh_tp", 0)
        else 1
    )


def batches_in_a_peek(loader: Any) -> int:
    """accelerate reads one step ahead. Behind a dispatcher, other ranks than 0 never read."""
    return (
        -1 if is_dispatched(loader) and loader.state.process_index else 2 * batches_per_step(loader)
    )


def repeat_the_saved_order(rest: Any, skipped: int, position: Position, patch_id: str) -> None:
    """Have `rest`, which is what `skip_first_batches` made, skip in the order of the saved pass."""
    base = base_of(rest)
    rows = skipped * batches_per_step(rest) * batch_size_of(base)
    if position.has_ended and rows < position.rows:  # The job skips in a later pass.
        position = Position()
    position = position._replace(rows=rows, has_ended=False)
    source = (ReplaySource if reads_a_stream(base) else SamplerSource)(base, position, patch_id)
    source.repeats_the_pass = position.epoch is not None  # Also on a rank that never reads.
    track(base).resume(source, peek=batches_in_a_peek(rest))
