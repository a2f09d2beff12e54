"""A whole job, on the one release whose trainer runs on CPUs with these stand-ins."""

import importlib.metadata

import pytest

import shimkit
from support.resume import Job, assert_does_no_harm, assert_resumes, assert_survives_kills

if importlib.metadata.version("torchtitan") != "0.2.2":
    pytest.skip("only torchtitan 0.2.2's trainer is set up for CPUs", allow_module_level=True)

from support.resume_torchtitan import train


@pytest.mark.parametrize("job", [Job(accumulation=2), Job(ranks=2, workers=1)], ids=repr)
def test_the_right_tokens_by_default(job):
    assert_resumes(train, job, weights=False)


def test_the_same_weights_with_exact_resume():
    shimkit.enable("exact-resume")
    assert_resumes(train, Job("shuffle", accumulation=2), weights=True)


def test_a_killed_job(tmp_path):
    shimkit.enable("exact-resume")
    assert_survives_kills(train, Job("shuffle", ranks=2), tmp_path)


def test_no_harm(tmp_path):
    assert_does_no_harm(train, Job(accumulation=4), tmp_path)
