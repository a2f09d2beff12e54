"""What `shimkit inspect` says of Lightning's and Fabric's checkpoints is what a resume does."""

import pytest

from support.inspection import assert_verdicts
from support.resume import Job
from support.resume_lightning import Module, train, train_with_fabric

PLAIN = Job("table", habits=("plain-loader",))


@pytest.mark.parametrize(
    ("train", "job"),
    [(train, PLAIN), (train_with_fabric, Job("shuffle", ranks=2))],
    ids=["fit", "Fabric"],
)
def test_with_shimkit(train, job, tmp_path):
    (record,) = assert_verdicts(train, job, tmp_path, {5: "exact"})
    assert [each["batches"] for each in record["positions"]] == [5] * job.ranks


@pytest.mark.parametrize(
    ("job", "expected", "said"),
    [
        (
            PLAIN,
            {5: "starts over", 24: "unproven"},
            "5 batches into epoch 0",
        ),
        (Job("table", habits=("after-epoch",)), {24: "exact"}, "between two epochs"),
        (Job(), {5: "loses rows"}, "1 batch (4 rows)"),
        (Job("table", habits=("before-batch",)), {24: "loses rows"}, "1 batch (4 rows)"),
    ],
    ids=["plain", "after an epoch", "stream", "before a batch"],
)
def test_without_shimkit(job, expected, said, tmp_path):
    assert said in assert_verdicts(train, job, tmp_path, expected, with_shimkit=False)[0]["said"]


def test_only_the_weights(tmp_path):
    class SavesWeights(Module):
        def save(self):
            if self.global_step in self.unsaved:
                self.trainer.save_checkpoint(self.launch.path(self.global_step), weights_only=True)

    def fit(job, launch):
        return train(job, launch, kind=SavesWeights)

    assert_verdicts(fit, PLAIN, tmp_path, {5: "fails"})
