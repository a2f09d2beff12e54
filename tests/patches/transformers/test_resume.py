import functools

import numpy as np
import pytest
from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

import shimkit
from shimkit._rigs import trainer_job
from support.patches import assert_three_ways
from support.resume import ROWS, Job, assert_does_no_harm, assert_resumes, assert_survives_kills
from support.resume_samples import assert_samples_resume
from support.resume_transformers import train


@pytest.mark.parametrize("name", ["resume-epoch", "replay", "seek", "half-written", "resume-order"])
def test_three_ways(name):
    assert_three_ways(f"transformers-{name}", affected=True)


@pytest.mark.parametrize(
    "job",
    [
        Job("shuffle", dispatch=True),
        Job("stateless", accumulation=5),
        Job("ragged", ranks=2, dispatch=True, accumulation=2),
        Job(ranks=2, workers=2),
        Job(ranks=2, habits=("two-nodes",)),
    ],
    ids=repr,
)
def test_the_right_rows_by_default(job):
    assert_resumes(train, job, weights=False)


@pytest.mark.parametrize(
    "job",
    [
        Job("shuffle", dispatch=True, accumulation=5),
        Job("stateful"),
        Job("map", workers=2, persistent=True),
        Job("ragged", ranks=2, dispatch=True),
        Job("ragged", ranks=2, habits=("one-shard",)),
    ],
    ids=repr,
)
def test_the_same_weights_with_exact_resume(job):
    shimkit.enable("exact-resume")
    assert_resumes(train, job, weights=True)


class Grouping(Trainer):
    def _get_train_sampler(self, *args):
        return LengthGroupedSampler(4, lengths=[row % 7 for row in range(ROWS)])


@pytest.mark.parametrize(
    ("job", "kind"),
    [
        (Job("table", ranks=2), Trainer),
        (Job("table", workers=1, persistent=True, accumulation=2), Trainer),
        (Job("table"), Grouping),
        (Job("table", ranks=2, accumulation=3), Grouping),
    ],
    ids=repr,
)
def test_a_table_has_the_same_weights_by_default(job, kind):
    assert_resumes(functools.partial(train, kind=kind), job, weights=True)


def test_a_killed_job(tmp_path):
    shimkit.enable("exact-resume")
    assert_survives_kills(train, Job("shuffle", ranks=2, dispatch=True), tmp_path)


@pytest.mark.parametrize("job", [Job(dispatch=True), Job("shuffle", ranks=2, workers=1)], ids=repr)
def test_no_harm(job, tmp_path):
    without, older = assert_does_no_harm(train, job, tmp_path)
    assert without == older


def test_stored_checkpoints(tmp_path):
    assert_samples_resume("transformers", tmp_path)


def test_a_setting_may_be_a_numpy_integer(tmp_path):
    trainer = trainer_job._trainer(str(tmp_path), trainer_job.CountingStream(4), steps=1)
    trainer.args.gradient_accumulation_steps = np.int64(2)
    trainer.train()
    assert '"accumulation": 2' in (tmp_path / "checkpoint-1/trainer_state.json").read_text()
