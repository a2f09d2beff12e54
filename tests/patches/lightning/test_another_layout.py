"""Lightning and Fabric are resumed with other ranks, workers, batch size or accumulation."""

import pytest

from support.another_layout import (
    assert_goes_on,
    assert_killed_on_three_and_finished_on_two,
    assert_whole_epochs,
    layouts,
    refusal,
    run_chain,
)
from support.patches import assert_three_ways
from support.resume import ROWS, Job
from support.resume_lightning import Module, train, train_with_fabric

PLAIN = ("plain-loader",)
BOTH = pytest.mark.parametrize("trainer", [train, train_with_fabric])


def test_three_ways():
    assert_three_ways("lightning-resume-layout", affected=True)


@BOTH
@pytest.mark.parametrize(
    "jobs",
    [
        layouts("shuffle", (4, 3), (3, 4), (2, 6)),
        layouts("filter", (2, 2, 2), (1, 2, 0, 2), (2, 2, 1)),
        layouts("stateful", (2, 2), (2, 3, 2), (2, 3, 2)),
        layouts("table", (1, 4), (3, 2, 0, 2), (2, 5, 2)),
    ],
    ids=str,
)
def test_a_stateful_loader(jobs, trainer, tmp_path):
    assert_goes_on(trainer, jobs, [3, 5], tmp_path)


@pytest.mark.parametrize(
    "jobs",
    [
        layouts("shuffle", (2, 3, 2), (3, 2), (1, 6), habits=PLAIN),
        layouts("table", (1, 4), (2, 2), (1, 2, 0, 2), habits=PLAIN),
        layouts("table", (3, 2), (1, 5), (2, 3), habits=(*PLAIN, "weighted-sampler")),
        layouts("table", (2, 2), (1, 6), (1, 6), habits=(*PLAIN, "estimates-steps")),
    ],
    ids=str,
)
def test_a_plain_loader(jobs, tmp_path):
    assert_goes_on(train, jobs, [3, 5], tmp_path)


@BOTH
def test_killed_on_three_ranks_and_finished_on_two(trainer, tmp_path):
    assert_killed_on_three_and_finished_on_two(
        trainer, Job("shuffle", habits=("one-shard",)), tmp_path
    )


@pytest.mark.parametrize("habits", [(), ("after-epoch",), PLAIN], ids=str)
def test_a_checkpoint_from_an_epochs_end_needs_no_position(habits, tmp_path):
    jobs = layouts("stateful", (2, 8, 2), (1, 12), max_steps=14, habits=habits)
    steps, said = run_chain(train, jobs, [6], tmp_path)
    assert (assert_whole_epochs(steps, ROWS, epochs=2, padding=0), said) == ([], [])


class Estimating(Module):
    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()

    def on_train_end(self):
        assert self.estimate == self.global_step


@pytest.mark.parametrize("cuts", [[6, 20], [24, 36]], ids=str)
@pytest.mark.parametrize("habits", [(), PLAIN], ids=str)
def test_a_job_finishes_its_epochs_and_its_schedule(habits, cuts, tmp_path):
    def by_epochs(job, launch):
        return train(job, launch, kind=Estimating, max_steps=-1, max_epochs=3)

    jobs = layouts("table", (1, 4), (2, 4), (2, 4), habits=habits)
    steps, _ = run_chain(by_epochs, jobs, cuts, tmp_path)
    assert assert_whole_epochs(steps, ROWS, epochs=3, padding=7) == []


@pytest.mark.parametrize(
    ("trainer", "habits"), [(train, ()), (train, PLAIN), (train_with_fabric, ())]
)
def test_a_dataset_that_splits_itself_is_refused(trainer, habits, tmp_path):
    error = refusal(trainer, *layouts("stateless", (2, 2), (3, 2), habits=habits), tmp_path)
    assert "world size was 2 and is now 3" in error
    assert "SHIMKIT_DISABLE=lightning-resume-layout" in error
