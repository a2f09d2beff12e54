"""TRL's trainers inherit `Trainer`'s loop, and so its patches."""

import pytest

import shimkit
from support.inspection import assert_verdicts
from support.resume import Job, assert_resumes, assert_survives_kills
from support.resume_trl import train_dpo, train_grpo, train_sft
from support.trl_trainers import RELEASE


def test_sft_has_the_right_rows_by_default():
    job = Job(accumulation=4, dispatch=True)
    assert_resumes(train_sft, job, weights=False)


@pytest.mark.parametrize("train", [train_sft, train_dpo])
def test_the_same_weights_with_exact_resume(train):
    shimkit.enable("exact-resume")
    assert_resumes(train, Job("shuffle", accumulation=4), weights=True)


@pytest.mark.skipif(RELEASE < (1,), reason="GRPO refuses a stream")
def test_grpo_has_the_same_prompts_and_weights_with_exact_resume():
    shimkit.enable("exact-resume")
    assert_resumes(train_grpo, Job(accumulation=4), weights=True)


def test_a_killed_job(tmp_path):
    shimkit.enable("exact-resume")
    assert_survives_kills(train_sft, Job("shuffle", ranks=2, dispatch=True), tmp_path)


def test_inspect_reads_its_checkpoint(tmp_path):
    assert_verdicts(train_sft, Job(accumulation=4), tmp_path, {2: "exact"})
