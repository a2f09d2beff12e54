"""A whole job, on the one release whose trainer runs on CPUs with these stand-ins."""

import importlib.metadata

import pytest

import shimkit
from support.inspection import assert_verdicts, inspect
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


@pytest.mark.parametrize(("with_shimkit", "verdict"), [(True, "exact"), (False, "loses rows")])
def test_inspect_says_what_a_resume_does(with_shimkit, verdict, tmp_path):
    def under_the_oracles_name(folder):
        folder.symlink_to(folder.name.replace("checkpoint", "step"))

    job, options = Job("shuffle", ranks=2, accumulation=4), {"damage": under_the_oracles_name}
    (record,) = assert_verdicts(
        train, job, tmp_path, {2: verdict}, with_shimkit=with_shimkit, **options
    )
    assert [each["batches"] for each in record["positions"]] == [8, 8]
    (tmp_path / "step-2" / "__1_0.distcp").unlink()
    assert "__1_0.distcp is missing" in inspect(tmp_path / "step-2")["said"]
