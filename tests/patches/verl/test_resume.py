"""A resumed job trains on the rows that it had not reached. The model's engine is stood in for."""

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler
from verl.trainer import sft_trainer_ray

from shimkit._rigs.verl_jobs import load_into_ppo, sft
from support.inspection import inspect
from support.padding import on_ranks, same_with_and_without
from support.patches import switched
from support.verl_losses import RELEASE

ROWS = range(13)  # Three batches of four, and a row that each epoch drops.


def resumed(folder, step, into="resumed", rows=ROWS, **options):
    return sft(rows, f"{folder}/{into}", f"{folder}/global_step_{step}", **options)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 0), (1, 2)])
def test_a_job_saved_after_any_step_goes_on_as_if_uninterrupted(tmp_path, ranks, workers):
    options = {"batch_size": 4, "workers": workers, "total_epochs": 3}
    cuts = (2, 3, 6) if workers else range(1, 10)

    def rank(_):
        whole = sft(ROWS, str(tmp_path), **options)
        once = {step: resumed(tmp_path, step, str(step), **options) for step in cuts}
        # Saved again by a job that was resumed inside an epoch, and by one resumed at its end.
        twice = {step: resumed(tmp_path / str(step - 1), step, **options) for step in (3, 4)}
        return whole, [*once.items(), *twice.items()]

    by_rank = on_ranks(rank, ranks)
    for whole, rests in by_rank:
        assert len(whole) == 9
        assert rests == [(step, whole[step:]) for step, _ in rests]
    for start in (0, 3, 6):
        epoch = {row for whole, _ in by_rank for rows in whole[start : start + 3] for row in rows}
        assert len(epoch) == 12


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_trainer_for_ray(tmp_path):
    """Its loop runs in one process. Ray is not started."""
    options = {"module": sft_trainer_ray, "batch_size": 4}

    def rank(_):
        return sft(ROWS, str(tmp_path), **options), resumed(tmp_path, 3, **options)

    ((whole, rest),) = on_ranks(rank, 1)
    assert len(rest) == 3
    assert rest == whole[3:]


@pytest.mark.parametrize(("before", "after", "workers"), [(1, 2, 0), (2, 1, 1)])
def test_another_number_of_ranks(tmp_path, before, after, workers):
    options = {"batch_size": 4, "workers": workers}

    def rank(_):
        rests = {step: resumed(tmp_path, step, str(step), **options) for step in (1, 3, 5)}
        rests[2] = resumed(tmp_path / "1", 2, **options)
        with switched(off=["verl-sft-other-ranks"]):  # An epoch's end does not need it.
            assert resumed(tmp_path, 3, **options) == rests[3]
        return sft(ROWS, f"{tmp_path}/whole", **options), rests

    on_ranks(lambda _: sft(ROWS, str(tmp_path), **options), before)
    for whole, rests in on_ranks(rank, after):
        assert rests == {step: whole[step:] for step in rests}


def test_the_next_epoch_draws_the_random_numbers_that_it_would_have(tmp_path):
    def rank(_):
        sft(ROWS, str(tmp_path), batch_size=4)
        torch.manual_seed(0)
        resumed(tmp_path, 3, batch_size=4)
        after_resume = torch.rand(()).item()
        torch.manual_seed(0)
        sft(ROWS, str(tmp_path), batch_size=4, total_epochs=1)
        return after_resume, torch.rand(()).item()

    ((after_resume, after_one_epoch),) = on_ranks(rank, 1)
    assert after_resume == after_one_epoch


def test_a_node_that_sees_only_its_own_ranks_files_resumes_as_it_did(tmp_path):
    def rank(number):
        whole = sft(ROWS, f"{tmp_path}/{number}", batch_size=4)
        return resumed(tmp_path / str(number), 1, batch_size=4) == whole[1:]

    assert on_ranks(rank) == [True, True]


def test_a_finished_job_and_a_changed_batch_size_stay_as_they_are(tmp_path):
    def rank(_):
        sft(ROWS, str(tmp_path), batch_size=4)
        finished = resumed(tmp_path, 3, batch_size=4, total_training_steps=3)
        return finished, resumed(tmp_path, 4, batch_size=6, total_epochs=3)

    assert same_with_and_without(rank, 1)[0][0] == []


@pytest.mark.parametrize("step", [2, 3])
def test_ppo_goes_on_with_its_samplers_order(step):
    def loader():
        sampler = RandomSampler(ROWS, generator=torch.Generator())
        return StatefulDataLoader(ROWS, 4, sampler=sampler, drop_last=True)

    saved, again = loader(), loader()
    whole = [(batch.tolist(), saved.state_dict()) for _ in range(2) for batch in saved]
    load_into_ppo(again, whole[step - 1][1], step)
    rest = [batch.tolist() for _ in range(step // 3, 2) for batch in again]
    assert len(rest) == 6 - step
    assert len({row for batch in rest[-3:] for row in batch}) == 12
    if step == 2 or RELEASE.release < (0, 8):  # Later releases drop the state at an epoch's end.
        assert rest == [batch for batch, _ in whole[step:]]


def test_inspect_says_what_a_resume_does(tmp_path):
    on_ranks(lambda _: sft(ROWS, str(tmp_path), batch_size=4))
    record = inspect(tmp_path / "global_step_2")
    assert (record["verdict"], record["step"]) == ("exact", 2)
    assert [(each["rank"], each["rows"]) for each in record["positions"]] == [(0, 4), (1, 4)]

    for file in (tmp_path / "global_step_2").iterdir():
        file.unlink()
    assert inspect(tmp_path / "global_step_2")["verdict"] == "starts over"

    def first_steps(_):
        return resumed(tmp_path, 2, batch_size=4)[0], sft(ROWS, "whole", batch_size=4)[0]

    assert all(again == first for again, first in on_ranks(first_steps))
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("4")
    assert "may not have finished" in inspect(tmp_path / "global_step_5")["said"]
