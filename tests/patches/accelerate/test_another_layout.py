"""An accelerate loop is resumed with other ranks, workers, batch size or accumulation."""

import pytest

from support.another_layout import (
    assert_goes_on,
    assert_killed_on_three_and_finished_on_two,
    assert_whole_epochs,
    layouts,
    run_chain,
)
from support.patches import assert_three_ways
from support.resume import ROWS, Job
from support.resume_accelerate import train

PLAIN = ("plain-loader",)


def test_three_ways():
    assert_three_ways("accelerate-resume-layout", affected=True)


@pytest.mark.parametrize(
    "jobs",
    [
        layouts("shuffle", (4, 3), (3, 4), (2, 6)),
        layouts("filter", (2, 2, 2), (1, 2, 0, 2), (1, 2, 0, 2), habits=PLAIN),
        layouts("shuffle", (2, 3, 2), (3, 2, 0), (1, 5, 1), dispatch=True),
        layouts("shuffle", (1, 4, 2), (2, 2), (2, 2), dispatch=True, habits=PLAIN),
        layouts("stateful", (1, 4, 2), (2, 3), (1, 2)),
        layouts("table", (1, 4), (3, 2), (2, 5, 2)),
        layouts("table", (2, 2), (1, 4), (2, 2), habits=(*PLAIN, "torch-sampler")),
        layouts("table", (2, 2), (2, 2), (1, 3), dispatch=True, habits=PLAIN),
    ],
    ids=str,
)
def test_the_rest_of_the_epoch_holds_each_row_once(jobs, tmp_path):
    assert_goes_on(train, jobs, [3, 5], tmp_path)


def test_killed_on_three_ranks_and_finished_on_two(tmp_path):
    assert_killed_on_three_and_finished_on_two(train, Job("shuffle", dispatch=True), tmp_path)


@pytest.mark.parametrize("habits", [(), ("after-epoch",)], ids=str)
def test_a_checkpoint_from_an_epochs_end_needs_no_position(habits, tmp_path):
    jobs = layouts("shuffle", (2, 8, 2), (1, 12), max_steps=14, habits=habits)
    steps, said = run_chain(train, jobs, [6], tmp_path)
    assert (assert_whole_epochs(steps, ROWS, epochs=2, padding=0), said) == ([], [])
