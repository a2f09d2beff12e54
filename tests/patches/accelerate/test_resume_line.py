"""The one line that says what a resume did with the data."""

import pytest

from support.resume import Job, the_resume_line
from support.resume_accelerate import train

PLAIN = ("plain-loader",)


@pytest.mark.parametrize(
    ("job", "then", "cut", "said"),
    [
        (Job(ranks=2), None, 30, "in epoch 1, after 24 of its rows, by seeking to the loader's"),
        (Job(), None, 24, "after the end of epoch 0, with no row to skip"),
        (Job("table", habits=PLAIN), None, 5, "after 20 of its rows, by skipping their indices"),
        (Job(habits=PLAIN), None, 5, "by replaying 5 batches. Checked: the layout and the epoch's"),
        (Job(ranks=2), Job(), 5, "after 20 of its rows, by sharing out the rest anew"),
    ],
    ids=str,
)
def test_it_says_where_and_how(job, then, cut, said, tmp_path):
    assert said in the_resume_line(train, job, cut, tmp_path, then)


def test_a_job_that_does_not_skip(tmp_path, monkeypatch):
    monkeypatch.setattr("accelerate.Accelerator.skip_first_batches", lambda self, loader, n: loader)
    line = the_resume_line(train, Job("table", habits=PLAIN), 5, tmp_path)
    assert "with a new pass, as the job has asked for no skip" in line
