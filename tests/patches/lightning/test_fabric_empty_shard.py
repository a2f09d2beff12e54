import functools

import lightning.fabric
import lightning_fabric
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shimkit
from support import resume as oracle
from support import resume_lightning, shard_loops, shards
from support.patches import assert_three_ways, switched

NAME = "Lightning Fabric"


class Loop(shard_loops.Loop):
    def __init__(self, package=lightning.fabric):
        self.fabric = package.Fabric(
            accelerator="cpu", devices=torch.distributed.get_world_size(), strategy="ddp"
        )
        self.fabric.launch()
        self.prepare, self.backward = self.fabric.setup_dataloaders, self.fabric.backward
        model = shards.Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        self.model, self.optimizer = self.fabric.setup(model, optimizer)

    def stateful(self, rows):
        loader = StatefulDataLoader(rows)
        return self.prepare(loader, use_distributed_sampler=False), loader

    @property
    def ddp(self):
        return self.model._forward_module


class TestFabric(shard_loops.LoaderGuardTests):
    name = NAME

    @pytest.fixture
    def make(self):
        return Loop


def test_reproducer():
    assert_three_ways("lightning-fabric-empty-shard", affected=True)


def test_the_stand_alone_package():
    make = functools.partial(Loop, lightning_fabric)
    job = shard_loops.training(make, [(2,), (2, 0)])
    shards.assert_reported(shards.observe(job).outcomes[1], NAME, 1, 1)
    shards.assert_stuck(shards.unguarded(job))
    assert shards.completed(shard_loops.training(make, [(2, 0), (2, 0)])) == [2, 2]


def test_a_loader_from_accelerate_inside_gives_one_report():
    def job(rank):
        loop = Loop()
        config = DataLoaderConfiguration(dispatch_batches=False)
        inner = Accelerator(cpu=True, dataloader_config=config).prepare(
            DataLoader(shards.Passes(0))
        )
        return loop.train(loop.prepare(inner))

    for _, (warning,) in shards.completed(shards.with_warnings(job)):
        assert warning.startswith(NAME)


@pytest.mark.parametrize("habits", [("set-epoch",), ("after-epoch",)], ids=str)
def test_lockstep_keeps_a_resume_exact(habits, monkeypatch):
    class Pass:
        def __init__(self, loader):
            self._dataloader, self.start = loader._dataloader, lambda: iterate(loader)

        def __iter__(self):
            return self.start()

    # Stands for `for batch in shimkit.lockstep(loader)` in the oracle's loop.
    wrapper = lightning.fabric.wrappers._FabricDataLoader
    iterate = wrapper.__iter__
    monkeypatch.setattr(wrapper, "__iter__", lambda self: iter(shimkit.lockstep(Pass(self))))
    monkeypatch.setattr(resume_lightning, "dataset", shards.uneven_stream(oracle.ROWS // 2))
    job, train = oracle.Job("shuffle", ranks=2, habits=habits), resume_lightning.train_with_fabric
    with switched(on=["exact-resume"]):
        oracle.assert_resumes(train, job, weights=True, says=["Uneven shards"])
