import pytest

import shimkit
from support.patches import assert_three_ways
from support.resume import Job, assert_does_no_harm, assert_resumes, assert_survives_kills
from support.resume_lightning import train, train_with_fabric


@pytest.mark.parametrize(
    "name", ["resume-position", "resume-epoch", "resume-random", "fabric-resume"]
)
def test_three_ways(name):
    assert_three_ways(f"lightning-{name}", affected=True)


@pytest.mark.parametrize(
    "job",
    [
        Job(),
        Job("map", habits=("after-epoch",)),
        Job(ranks=2, habits=("set-epoch", "max-epochs", "after-epoch")),
        Job(workers=2, persistent=True),
        Job("stateless", habits=("before-batch",)),
    ],
    ids=repr,
)
def test_the_right_rows_by_default(job):
    assert_resumes(train, job, weights=False)


@pytest.mark.parametrize(
    "job",
    [
        Job("shuffle", habits=("set-epoch", "after-epoch")),
        Job("shuffle", habits=("set-epoch", "after-epoch", "max-epochs")),
        Job("shuffle", ranks=2, workers=1, habits=("set-epoch",)),
        Job("stateful", accumulation=5, habits=("validate",)),
        Job(habits=("after-validation", "max-epochs")),
        Job("table", habits=("after-epoch", "max-epochs")),
        Job("table", ranks=2, habits=("torch-sampler",)),
    ],
    ids=repr,
)
def test_the_same_weights_with_exact_resume(job):
    shimkit.enable("exact-resume")
    assert_resumes(train, job, weights=True)


@pytest.mark.parametrize(
    "job",
    [
        Job(),
        Job(ranks=2, habits=("after-epoch",)),
        Job("table", ranks=2, accumulation=2, habits=("torch-sampler",)),
    ],
    ids=repr,
)
def test_fabric_has_the_right_rows_by_default(job):
    assert_resumes(train_with_fabric, job, weights=False)


@pytest.mark.parametrize(
    "job",
    [
        Job("shuffle", ranks=2, habits=("set-epoch",)),
        Job("map", workers=2, persistent=True, habits=("set-epoch", "after-epoch")),
    ],
    ids=repr,
)
def test_fabric_has_the_same_weights_with_exact_resume(job):
    shimkit.enable("exact-resume")
    assert_resumes(train_with_fabric, job, weights=True)


@pytest.mark.parametrize("trainer", [train, train_with_fabric])
def test_a_killed_job(trainer, tmp_path):
    shimkit.enable("exact-resume")
    assert_survives_kills(trainer, Job("shuffle", ranks=2, habits=("set-epoch",)), tmp_path)


@pytest.mark.parametrize("trainer", [train, train_with_fabric])
def test_no_harm(trainer, tmp_path):
    assert_does_no_harm(trainer, Job(ranks=2), tmp_path)
