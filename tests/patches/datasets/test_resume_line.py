"""A stream that the job resumes by itself says so, once."""

import itertools

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shimkit._loaders.messages import Report
from shimkit._rigs.messages import shimkit_log
from shimkit._rigs.streams import source


@pytest.fixture
def lines(monkeypatch):
    monkeypatch.setattr(Report, "has_any_begun", False)  # As in a new process.
    with shimkit_log("shimkit.resume") as logged:
        yield logged


def resumed(cut, epoch=0):
    first, second = (source().shuffle(seed=0, buffer_size=4) for _ in range(2))
    first.set_epoch(epoch)
    list(itertools.islice(first, cut))
    second.load_state_dict(first.state_dict())
    return second


@pytest.mark.parametrize("read", [list, lambda stream: list(DataLoader(stream))])
@pytest.mark.parametrize(
    ("cut", "epoch", "place"),
    [
        (5, 0, "in epoch 0"),
        (0, 2, "at the start of epoch 2"),
        (None, 1, "after the end of epoch 1"),
    ],
)
def test_the_line_says_where(lines, read, cut, epoch, place):
    read(resumed(cut, epoch))
    how = "from a stream's saved state. Checked: nothing. (datasets-resume-once)"
    assert lines == [f"shimkit: resuming {place}, {how}"]


def test_a_peek_and_a_second_stream_add_no_line(lines):
    stream, other = resumed(5), resumed(7)
    next(iter(stream))
    list(zip(stream, other, strict=False))
    assert len(lines) == 1


def test_a_fresh_a_rewound_and_an_unused_state_are_silent(lines):
    moved_on = resumed(5)
    moved_on.set_epoch(1)
    for stream in (source(), resumed(0), moved_on):
        assert list(stream)
    assert lines == []


def test_a_stateful_loader_speaks_for_its_stream(lines):
    first, second = StatefulDataLoader(source()), StatefulDataLoader(source())
    list(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    list(second)
    (line,) = lines
    assert "after 5 of its rows" in line
