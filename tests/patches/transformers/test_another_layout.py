"""`Trainer` is resumed with other ranks, workers, batch size or accumulation."""

import json

import pytest
import torch
from transformers import Trainer

from support.another_layout import (
    assert_goes_on,
    assert_killed_on_three_and_finished_on_two,
    assert_whole_epochs,
    layouts,
    refusal,
    run_chain,
)
from support.patches import assert_three_ways, switched
from support.resume import ROWS, Job, Launch, Stateless, start
from support.resume_transformers import train


def test_three_ways():
    assert_three_ways("transformers-resume-layout", affected=True)


@pytest.mark.parametrize(
    "jobs",
    [
        layouts("shuffle", (4, 3), (3, 4), (2, 6)),
        layouts("filter", (2, 2, 2), (1, 2, 0, 2)),
        layouts("shuffle", (2, 3, 2), (3, 2, 0), (1, 5, 1), dispatch=True),
        layouts("ragged", (1, 4, 2), (2, 3, 0, 2), habits=("one-shard",)),
        layouts("stateless", (2, 2, 2), (3, 3), (3, 3)),
        layouts("table", (1, 4), (3, 2, 0, 2), (2, 5, 2)),
        layouts("table", (2, 2), (1, 5), dispatch=True),
        layouts("table", (1, 5), (2, 2), (2, 2), dispatch=True),
    ],
    ids=str,
)
def test_the_rest_of_the_epoch_holds_each_row_once(jobs, tmp_path):
    assert_goes_on(train, jobs, [3, 5][: len(jobs) - 1], tmp_path)


def test_killed_on_three_ranks_and_finished_on_two(tmp_path):
    assert_killed_on_three_and_finished_on_two(
        train, Job("shuffle", habits=("one-shard",)), tmp_path
    )


@pytest.mark.parametrize("dispatch", [False, True])
def test_a_save_after_a_streams_last_batch(dispatch, tmp_path):
    jobs = layouts("shuffle", (2, 8, 2), (1, 12), dispatch=dispatch)
    steps, _ = run_chain(train, [job.but(max_steps=14) for job in jobs], [6], tmp_path)
    assert assert_whole_epochs(steps, ROWS, epochs=2, padding=0) == []


class Grouping(Trainer):
    def _get_train_sampler(self, *args):
        from transformers.trainer_pt_utils import LengthGroupedSampler

        size = self.args.train_batch_size * self.args.gradient_accumulation_steps
        return LengthGroupedSampler(size, lengths=[row % 7 for row in range(ROWS)])


@pytest.mark.parametrize("kind", [Trainer, Grouping])
@pytest.mark.parametrize(
    ("settings", "cuts"),
    [
        ([(1, 4), (2, 4), (2, 4)], [6, 20]),  # Resumed again in the second epoch.
        ([(2, 8), (1, 4), (1, 4)], [6, 30]),  # Both times at an epoch's end.
        ([(2, 4), (1, 2, 0, 2), (1, 8)], [3, 9]),
    ],
    ids=str,
)
def test_a_job_finishes_its_epochs_and_its_schedule(settings, cuts, kind, tmp_path):
    def by_epochs(job, launch):
        options = {"max_steps": -1, "num_train_epochs": 3, "logging_steps": 1}
        return train(job, launch._replace(save_at=range(99)), kind=kind, **options)

    steps, said = run_chain(by_epochs, layouts("table", *settings), cuts, tmp_path)
    assert assert_whole_epochs(steps, ROWS, epochs=3, padding=7) == []
    saved = tmp_path / "2" / f"checkpoint-{len(steps)}"
    state = json.loads((saved / "trainer_state.json").read_text())
    epochs = [each["epoch"] for each in state["log_history"]]
    assert (state["max_steps"], epochs, epochs[-1]) == (len(steps), sorted(epochs), 3)
    assert torch.load(saved / "scheduler.pt")["_last_lr"][0] == 0
    assert torch.load(saved / "training_args.bin", weights_only=False).max_steps == -1
    assert said == []


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        rows = Stateless(self.args.process_index, self.args.world_size)
        return torch.utils.data.DataLoader(rows, self.args.train_batch_size)


def test_a_dataset_that_splits_itself_is_refused(tmp_path):
    def own(job, launch, **options):
        return train(job, launch, kind=OwnLoader, **options)

    two, one = layouts("stateless", (2, 2), (1, 4), max_steps=8)
    error = refusal(own, two, one, tmp_path)
    assert "world size was 2 and is now 1" in error
    assert "SHIMKIT_DISABLE=transformers-resume-layout" in error
    launch = Launch(tmp_path / "rest", tmp_path / "checkpoint-5")
    with switched(off=["transformers-resume-layout"]):
        (trace,), said = start(own, one, launch)
    assert trace.batches
    assert len(said) == 1
    (trace,), said = start(lambda *args: own(*args, ignore_data_skip=True), one, launch)
    assert (trace.batches[0], said) == ((5, [0, 1, 2, 3]), [])
