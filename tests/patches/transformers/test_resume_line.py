"""The one line that says what a resume did with the data."""

import functools

import pytest

import shimkit
from support.another_layout import layouts
from support.resume import Job, Launch, resume_lines, start, the_resume_line
from support.resume_transformers import train


@pytest.mark.parametrize(
    ("job", "cut", "said"),
    [
        (
            Job("shuffle", ranks=2, dispatch=True),
            30,
            "in epoch 1, after 24 of its rows, by replaying 12 batches. Checked: the layout and "
            "the epoch's first batch. With SHIMKIT_ENABLE=exact-resume",
        ),
        (Job("table", ranks=2), 5, "in epoch 0, after 20 of its rows, by skipping their indices"),
        (Job("table"), 24, "at the start of epoch 1, with no row to skip"),
    ],
    ids=str,
)
def test_by_default(job, cut, said, tmp_path):
    assert said in the_resume_line(train, job, cut, tmp_path)


def test_a_seek(tmp_path):
    shimkit.enable("exact-resume")
    line = the_resume_line(train, Job("plain", batch_size=1), 60, tmp_path)
    assert "after 60 of its rows, by seeking. Checked: the layout and the last 8 batches" in line


@pytest.mark.parametrize("data", ["table", "filter"])
def test_the_rows_add_up_over_two_changes_of_layout(data, tmp_path):
    first, second, third = layouts(data, (2, 2), (1, 3, 0), (2, 1), max_steps=12)
    line = the_resume_line(train, first, 5, tmp_path, then=second)
    assert "after 20 of its rows, by sharing out the rest anew: the data-parallel world" in line
    start(train, second, Launch(tmp_path, tmp_path / "checkpoint-5", save_at=(8,)))
    (line,) = resume_lines(train, third, Launch(tmp_path, tmp_path / "checkpoint-8"))
    assert "in epoch 0, after 29 of its rows" in line


def test_a_job_that_starts_its_data_over(tmp_path):
    restart = functools.partial(train, ignore_data_skip=True)
    assert "as ignore_data_skip asks" in the_resume_line(restart, Job(), 5, tmp_path)


def test_other_data_than_the_saved_job_had(tmp_path):
    line = the_resume_line(train, Job("plain"), 5, tmp_path, then=Job("shuffle"))
    assert "though the data does not begin as it did then" in line


def test_a_checkpoint_from_without_shimkit(tmp_path):
    job = Job("plain", max_steps=32)
    shimkit.disable("all")
    start(train, job, Launch(tmp_path, save_at=(30,)))
    shimkit.enable("transformers-re*", "accelerate-*")
    (line,) = resume_lines(train, job, Launch(tmp_path, tmp_path / "checkpoint-30"))
    assert "in epoch 1, after 24 of its rows, by replaying 6 batches. Checked: nothing" in line
