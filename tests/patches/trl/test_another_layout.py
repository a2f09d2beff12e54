"""TRL's trainers are resumed with other ranks, workers or batch size."""

import pytest

from support.another_layout import (
    assert_goes_on,
    assert_killed_on_three_and_finished_on_two,
    layouts,
)
from support.resume import Job
from support.resume_trl import train_sft


@pytest.mark.parametrize(
    "jobs",
    [
        layouts("shuffle", (2, 3, 2), (1, 6), dispatch=True),
        layouts("table", (1, 6), (2, 4)),
    ],
    ids=str,
)
def test_the_rest_of_the_epoch_holds_each_row_once(jobs, tmp_path):
    assert_goes_on(train_sft, jobs, [3], tmp_path)


def test_killed_on_three_ranks_and_finished_on_two(tmp_path):
    assert_killed_on_three_and_finished_on_two(train_sft, Job("table"), tmp_path)
