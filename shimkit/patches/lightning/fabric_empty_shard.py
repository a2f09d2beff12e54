"""A Fabric loader that runs out early ends like any finished epoch.

The shared code in `_shards` is told of each pass and each backward pass. When a rank's pass has
ended, it checks that rank's next collective against what the peers are waiting in.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from shimkit._shards.collectives import track_joins
from shimkit._shards.loader_watch import LoaderWatch, reporter_for, run_backward
from shimkit._shards.loop_monitor import open_loop_monitor
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-fabric-empty-shard",
    topic="shards",
    symptom="A rank whose loader is empty or shorter moves on while its peers hang.",
    cause="The loader from Fabric.setup_dataloaders ends like any finished epoch, whatever the "
    "other ranks hold.",
    cure="Raises EmptyShardError if that rank enters a collective while a peer waits for it in a "
    "step. Warns where the job may be valid.",
    window=Window("2.2.0", fault_is_older=True),
    needs=("torch",),
)

_NAME = "Lightning Fabric"
# Kept beside the loaders, so that they pickle and copy as they do without the patch.
_watches: WeakKeyDictionary[Any, LoaderWatch] = WeakKeyDictionary()


@PATCH.wraps("lightning_fabric.wrappers", "_FabricDataLoader.__iter__")
@PATCH.wraps("lightning.fabric.wrappers", "_FabricDataLoader.__iter__")
def _iterate(upstream: Upstream, self: Any) -> Iterator[Any]:
    if self not in _watches:
        _watches[self] = LoaderWatch(reporter_for(PATCH.id, _NAME))
    has_loaded_state = getattr(self._dataloader, "next_iter_state", None) is not None  # torchdata
    yield from _watches[self].over(upstream(self), self._num_iter_calls, resumed=has_loaded_state)


PATCH.wraps("lightning_fabric.fabric", "Fabric.backward")(run_backward)
PATCH.wraps("lightning.fabric.fabric", "Fabric.backward")(run_backward)
track_joins(PATCH)


@PATCH.wraps("lightning_fabric.fabric", "Fabric.setup")
@PATCH.wraps("lightning.fabric.fabric", "Fabric.setup")
@PATCH.wraps("lightning_fabric.fabric", "Fabric.setup_module")
@PATCH.wraps("lightning.fabric.fabric", "Fabric.setup_module")
def _setup(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Ahead of the model's first collective, so that every rank has a note by then."""
    open_loop_monitor(reporter_for(PATCH.id, _NAME))
    return upstream(self, *args, **kwargs)


@PATCH.reproducer
def _reproduce() -> Seen:
    import torch

    from shimkit._rigs.lightning_package import import_fabric
    from shimkit._rigs.ranks import is_stranded, run_ranks

    package = import_fabric()

    def train(rank: int) -> int:
        fabric = package.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        model, rows, steps = fabric.setup(torch.nn.Linear(1, 1)), [torch.ones(1)] * 2, 0
        loader = fabric.setup_dataloaders(
            torch.utils.data.DataLoader(rows), use_distributed_sampler=False
        )
        for _ in range(2):
            for batch in loader:
                fabric.backward(model(batch).sum())
                steps += 1
            if rank == 1:
                rows.clear()
        fabric.barrier()
        return steps

    peer, emptied = run_ranks(train, until_stuck=True)
    if emptied.error == "EmptyShardError":
        return Seen(False, "rank 1 is empty in its second epoch: EmptyShardError")
    if not is_stranded([peer, emptied]):
        raise RuntimeError(f"neither the fault nor the guard: {peer}, {emptied}")
    return Seen(True, "rank 1 is empty in its second epoch: its barrier met rank 0's gradient sync")
