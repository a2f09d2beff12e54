"""The check of a resume on another number of ranks."""

import datasets
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torchdata.stateful_dataloader import StatefulDataLoader

import shimkit


def table():
    return datasets.Dataset.from_dict({"x": range(96)}).to_iterable_dataset(num_shards=4)


def sampled(rank, size):
    sampler = torch.utils.data.DistributedSampler(range(96), size, rank)
    return StatefulDataLoader(list(range(96)), 4, sampler=sampler)


class SplitsItself(torch.utils.data.IterableDataset):
    def __init__(self, rank, size):
        self.rows = range(rank, 40, size)

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize(
    ("build", "options", "says"),
    [
        (lambda: table().shuffle(seed=0, buffer_size=9), {"ranks": 4}, "on 2 ranks"),
        (table, {"ranks": 2, "resume_ranks": 3, "workers": 1, "batch_size": 4}, "on 3 ranks"),
        (table, {"resume_ranks": 2}, "on 2 ranks"),
        (sampled, {"ranks": 4, "resume_ranks": 3}, "to fill the last batches"),
    ],
)
def test_a_sound_stream_goes_on_and_no_resume_is_reported(build, options, says, caplog):
    report = shimkit.verify(build, **options)
    assert report.ok, report
    assert (report.checks[-1].check, says in report.checks[-1].detail) == ("rescale", True)
    assert [each for each in caplog.records if each.name == "shimkit.resume"] == []

    loader = sampled(0, 1)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    next(iter(loader))
    assert "resuming" in caplog.text


def test_a_stream_that_changes_with_the_ranks_after_its_first_batch():
    def build(rank, size):
        share = split_dataset_by_node(table(), rank, size)
        return share.filter(lambda row: size > 1 or row["x"] < 90)

    check = shimkit.verify(build, ranks=2).checks[-1]
    assert (check.check, check.ok) == ("rescale", False)
    assert "loses 6 rows" in check.detail


def test_a_refusal_fails_only_if_that_resume_is_asked_for():
    def build(rank, size):
        return StatefulDataLoader(SplitsItself(rank, size))

    report = shimkit.verify(build, ranks=2)
    assert (report.ok, len(report.checks)) == (True, 5)
    assert "Not checked: a resume on 1 rank is refused" in str(report)
    asked = shimkit.verify(build, ranks=2, resume_ranks=4).checks[-1]
    assert (asked.ok, "splits itself" in asked.detail) == (False, True)


def test_an_endless_stream_is_unproven():
    report = shimkit.verify(lambda: table().repeat(None), ranks=2, max_rows=300)
    assert (report.checks[-1].check, report.checks[-1].ok) == ("rescale", None)
