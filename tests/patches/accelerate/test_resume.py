import accelerate
import pytest
from packaging.version import Version

import shimkit
from support.patches import assert_three_ways
from support.resume import Job, assert_does_no_harm, assert_resumes, assert_survives_kills
from support.resume_accelerate import train


@pytest.mark.parametrize("name", ["resume-look-ahead", "resume-epoch", "resume-ranks"])
def test_three_ways(name):
    assert_three_ways(f"accelerate-{name}", affected=True)


def test_skip_epoch_three_ways():
    affected = Version(accelerate.__version__) < Version("1.15")
    assert_three_ways("accelerate-skip-epoch", affected=affected)


@pytest.mark.parametrize(
    "job",
    [
        Job(),
        Job("map", dispatch=True, accumulation=5, habits=("set-epoch",)),
        Job("stateless", ranks=2, habits=("after-epoch",)),
        Job("stateful", ranks=2, dispatch=True, habits=("set-epoch", "after-epoch")),
        Job("ragged", ranks=2, dispatch=True, habits=("set-epoch",)),
        Job(ranks=2, accumulation=2),
        Job(ranks=2, workers=2, dispatch=True),
        Job(workers=2, persistent=True),
        Job("table"),
    ],
    ids=repr,
)
def test_the_same_weights_by_default(job):
    assert_resumes(train, job, weights=True)


@pytest.mark.parametrize(
    "job", [Job("shuffle", ranks=2), Job("shuffle", workers=1, dispatch=True)], ids=repr
)
def test_a_shuffle_with_exact_resume(job):
    shimkit.enable("exact-resume")
    assert_resumes(train, job, weights=True)


def test_a_killed_job(tmp_path):
    shimkit.enable("exact-resume")
    assert_survives_kills(train, Job("shuffle", ranks=2, dispatch=True), tmp_path)


@pytest.mark.parametrize("job", [Job(), Job("ragged", ranks=2, dispatch=True)], ids=repr)
def test_no_harm(job, tmp_path):
    assert_does_no_harm(train, job, tmp_path)
