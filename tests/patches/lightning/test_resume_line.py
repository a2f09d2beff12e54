"""The one line that says what a resume did with the data."""

import sys

import lightning
import pytest

from support.docs import ROOT
from support.processes import run
from support.resume import Job, the_resume_line
from support.resume_lightning import train, train_with_fabric

PLAIN = ("plain-loader",)


@pytest.mark.parametrize(
    ("job", "then", "cut", "said"),
    [
        (Job(ranks=2), None, 30, "in epoch 1, after 24 of its rows, by seeking to the loader's"),
        (Job("table", habits=PLAIN), None, 24, "after the end of epoch 0, with no row to skip"),
        (
            Job("table", habits=PLAIN),
            None,
            5,
            "skipping their indices. Checked: the layout and the",
        ),
        (Job(habits=("after-epoch", "max-epochs")), None, 24, "after the end of epoch 0, with no"),
        (Job(habits=PLAIN), None, 5, "after 20 of its rows, by replaying 5 batches"),
        (Job("plain", habits=PLAIN), Job("shuffle", habits=PLAIN), 5, "so no row is skipped"),
        (Job(ranks=2), Job(), 5, "after 20 of its rows, by sharing out the rest anew"),
    ],
    ids=str,
)
def test_it_says_where_and_how(job, then, cut, said, tmp_path):
    assert said in the_resume_line(train, job, cut, tmp_path, then)


def test_fabric(tmp_path):
    line = the_resume_line(train_with_fabric, Job(ranks=2), 30, tmp_path)
    assert "in epoch 1, after 24 of its rows, by seeking" in line


def test_the_readmes_example_prints_what_it_shows():
    printed = run(sys.executable, ROOT / "examples/kill_and_resume.py", timeout=600)
    shown = (ROOT / "README.md").read_text()
    assert len(lines := printed.stdout.splitlines()) == 2
    assert lines[1] in shown
    assert ": 0 of 100" not in lines[0]
    # Older releases lose another number of rows.
    assert lines[0] in shown or f"lightning=={lightning.__version__}" not in shown
    assert ": 0 of 100 rows lost, 0 repeated" in lines[1]
