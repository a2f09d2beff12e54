"""Jobs that are right without shimkit. Each test runs with it and without."""

import itertools

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, DistributedSampler

from shimkit import ShimkitWarning
from support import habits

ALL = list(range(24))


@pytest.fixture(autouse=True)
def _forget_the_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


either_way = pytest.mark.usefixtures("_either_way")


def job(data=ALL, stateful=False, **options):
    set_seed(0)
    settings = DataLoaderConfiguration(use_stateful_dataloader=stateful)
    accelerator = Accelerator(cpu=True, dataloader_config=settings)
    return accelerator, accelerator.prepare(DataLoader(data, **options))


def rows_of(batches, count=None):
    return [int(row) for batch in itertools.islice(batches, count) for row in batch]


def save_after(count, accelerator, loader):
    rows = rows_of(batches := iter(loader), count)
    accelerator.save_state("saved")
    del batches
    return rows


def rest_after(count, accelerator, loader):
    accelerator.load_state("saved")
    return rows_of(skip_first_batches(loader, count))


@either_way
def test_a_save_does_not_set_the_sampler_running():
    accelerator, loader = job(batch_sampler=habits.CountsItself())
    rows = []
    for batch in loader:
        rows += batch.tolist()
        accelerator.save_state("saved")
    assert sorted(rows) == ALL


@either_way
def test_a_skip_without_a_load_moves_a_random_stream_on():
    whole = rows_of(job(habits.RandomOffsets())[1])
    assert rows_of(skip_first_batches(job(habits.RandomOffsets())[1], 4)) == whole[4:]


@either_way
def test_a_stream_that_seeds_itself():
    first = save_after(4, *job(habits.RandomOffsets(7)))
    assert first + rest_after(4, *job(habits.RandomOffsets(7))) == list(habits.RandomOffsets(7))


@either_way
def test_a_loader_for_each_epoch():
    def options(epoch):
        return {"shuffle": True, "generator": torch.Generator().manual_seed(epoch)}

    accelerator, loader = job(**options(0))
    rows_of(loader)
    first = save_after(6, accelerator, accelerator.prepare(DataLoader(ALL, **options(1))))
    assert sorted(first + rest_after(6, *job(**options(1)))) == ALL


@either_way
def test_a_skip_in_the_epoch_after_the_saved_one():
    accelerator, loader = job(sampler=DistributedSampler(ALL, 1, 0))
    save_after(None, accelerator, loader)
    second = rows_of(loader)
    accelerator, loader = job(sampler=DistributedSampler(ALL, 1, 0))
    loader.set_epoch(1)
    assert rest_after(1, accelerator, loader) == second[1:]


class Ramp:
    batch_size = 1

    def __iter__(self):
        rows = iter(ALL)
        for size in (1, 1, 2, 2, 2, 4, 4, 4, 4):
            self.batch_size = size
            yield list(itertools.islice(rows, size))

    def __len__(self):
        return 9


@either_way
def test_a_batch_size_that_ramps_up():
    first = save_after(4, *job(batch_sampler=Ramp()))
    assert first + rest_after(4, *job(batch_sampler=Ramp())) == ALL


@either_way
def test_a_sampler_with_the_name_of_torchs():
    first = save_after(6, *job(batch_size=2, sampler=habits.RandomSampler()))
    assert sorted(first + rest_after(3, *job(batch_size=4, sampler=habits.RandomSampler()))) == ALL


@either_way
def test_going_back_to_the_best_weights_keeps_the_orders_fresh():
    accelerator, loader = job(shuffle=True, generator=torch.Generator().manual_seed(0))
    orders = [save_after(None, accelerator, loader)]
    for _ in range(3):
        orders.append(rows_of(loader))
        accelerator.load_state("saved")
    assert len(set(map(tuple, orders))) == 4


def test_a_refusal_waits_until_the_loader_is_read():
    save_after(2, *job(stateful=True, batch_sampler=habits.FromRowsConsumed(batch_size=2)))
    accelerator, loader = job(stateful=True, batch_sampler=habits.FromRowsConsumed(batch_size=4))
    accelerator.load_state("saved")
    with pytest.raises(ValueError, match="batch size was 2 and is now 4"):
        next(iter(loader))


def test_an_order_that_cannot_be_drawn_again_is_named():
    accelerator, loader = job(batch_sampler=habits.CountsItself())
    rows_of(batch for batch in loader)
    save_after(6, accelerator, loader)
    with pytest.warns(ShimkitWarning, match="order has not come again"):
        rest_after(6, *job(batch_sampler=habits.CountsItself()))
