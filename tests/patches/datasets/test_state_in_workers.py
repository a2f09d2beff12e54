"""A stream's own state, while a loader's workers read copies of it."""

import itertools

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shimkit import ShimkitWarning
from support.oracle import through_a_file
from support.patches import switched
from support.row_oracle import numbers, source

PATCH = "datasets-state-in-workers"


def loader(kind=DataLoader, workers=2, epoch=0, state=None):
    stream = source("arrow", 4)
    stream.set_epoch(epoch)
    if state:
        stream.load_state_dict(state)
    return kind(stream, batch_size=2, num_workers=workers)


@pytest.fixture(scope="module")
def lost():
    first = loader(epoch=1)
    numbers(itertools.islice(first, 5))
    with pytest.warns(ShimkitWarning, match=f"{PATCH}.*StatefulDataLoader"):
        return through_a_file(first.dataset.state_dict())


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize("workers", [0, 2])
def test_it_is_refused_with_the_count_of_batches(lost, workers, epoch):
    with pytest.raises(ValueError, match=f"5 batches into epoch 1.*{PATCH}.*StatefulDataLoader"):
        iter(loader(workers=workers, epoch=epoch, state=lost))


def test_it_does_not_stand_in_the_way_of_the_next_epoch_or_of_a_job_without_the_patch(lost):
    assert numbers(loader(epoch=2, state=lost)) == numbers(loader(epoch=2))
    with switched(off=[PATCH]):
        assert numbers(loader(epoch=1, state=lost)) == numbers(loader(epoch=1))


@pytest.mark.parametrize("batches", [1, None])
def test_a_save_after_a_peek_or_a_whole_pass_is_sound(batches):
    first = loader()
    numbers(itertools.islice(first, batches))
    assert sorted(numbers(loader(state=first.dataset.state_dict()))) == list(range(48))


def test_a_job_that_also_saves_a_stateful_loader_resumes_from_that():
    first = loader(StatefulDataLoader)
    before = numbers(itertools.islice(first, 5))
    state = first.dataset.state_dict()
    resumed = loader(StatefulDataLoader, state=state)
    resumed.load_state_dict(first.state_dict())
    assert before + numbers(resumed) == numbers(resumed)
    with pytest.raises(ValueError, match=PATCH):
        iter(loader(StatefulDataLoader, state=state))


def test_one_position_is_not_given_to_several_workers():
    first = loader(workers=0)
    numbers(itertools.islice(first, 5))
    with pytest.raises(ValueError, match=f"Each of 2 DataLoader workers.*{PATCH}"):
        iter(loader(state=first.dataset.state_dict()))
