"""A Fabric loader with nothing in it ends like any finished epoch."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from shimkit._shards.empty_shard import rank_and_world_size
from shimkit._shards.loader_watch import LoaderWatch
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-fabric-empty-shard",
    topic="shards",
    symptom="A rank whose loader is empty skips the epoch while its peers hang.",
    cause="The loader from Fabric.setup_dataloaders ends like any finished epoch, whatever the "
    "other ranks hold.",
    cure="Raises EmptyShardError if the loader has fed a backward pass and a peer still has data. "
    "Warns if the loader may be for evaluation.",
    window=Window("2.2.0", fault_is_older=True),
    needs=("torch",),
)

# Kept beside the loaders, so that they pickle and copy as they do without the patch.
_watches: WeakKeyDictionary[Any, LoaderWatch] = WeakKeyDictionary()


@PATCH.wraps("lightning_fabric.wrappers", "_FabricDataLoader.__iter__")
@PATCH.wraps("lightning.fabric.wrappers", "_FabricDataLoader.__iter__")
def _iterate(upstream: Upstream, self: Any) -> Iterator[Any]:
    if self not in _watches:
        _watches[self] = LoaderWatch("Lightning Fabric", rank_and_world_size())
    has_loaded_state = getattr(self._dataloader, "next_iter_state", None) is not None  # torchdata
    yield from _watches[self].over(upstream(self), self._num_iter_calls, resumed=has_loaded_state)


@PATCH.wraps("lightning_fabric.fabric", "Fabric.backward")
@PATCH.wraps("lightning.fabric.fabric", "Fabric.backward")
def _backward(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    LoaderWatch.before_backward()
    return upstream(self, *args, **kwargs)


@PATCH.reproducer
def _reproduce() -> Seen:
    from importlib import import_module, util

    import torch

    from shimkit._rigs.ranks import results_of, run_ranks

    package = import_module(
        "lightning.fabric" if util.find_spec("lightning") else "lightning_fabric"
    )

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
        return steps

    peer, emptied = run_ranks(train)
    if emptied.error == "EmptyShardError":
        return Seen(False, "rank 1 is empty in its second epoch: EmptyShardError")
    if results_of([emptied]) != [2] or peer.kind == "returned":
        raise RuntimeError(f"neither the fault nor the guard: {peer}, {emptied}")
    return Seen(True, "rank 1 is empty in its second epoch: it finished, and left rank 0 mid-step")
