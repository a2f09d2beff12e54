"""Folders of `save_state` that are stale, shared by no one, or could not be written."""

import os

import pytest
import torch

from support import failed_saves
from support.resume import Job, Launch, on_ranks, start
from support.resume_accelerate import train


@pytest.mark.parametrize("code", [failed_saves.FULL, failed_saves.READ_ONLY], ids=os.strerror)
def test_a_failed_save_harms_nothing(code, tmp_path):
    job = Job(habits=("plain-loader",))
    failed_saves.assert_a_failed_save_harms_nothing(train, job, tmp_path, code)


def test_it_goes_on_without_our_files(tmp_path):
    failed_saves.assert_goes_on_without_our_files(train, Job(ranks=2), tmp_path)


@pytest.mark.parametrize("habits", [(), ("plain-loader",)], ids=str)
def test_stale_files_do_not_count(habits, tmp_path):
    job = Job("filter", ranks=2, habits=habits)
    failed_saves.assert_stale_files_do_not_count(train, job, tmp_path)


@pytest.mark.parametrize("data", ["filter", "table"])
def test_each_rank_has_a_folder_of_its_own(data, tmp_path):
    job = Job(data, ranks=2, max_steps=9)

    def both():
        launch = Launch(tmp_path / str(torch.distributed.get_rank()), save_at=(4,))
        whole = train(job, launch)
        torch.distributed.barrier()
        for path in (tmp_path / "0/checkpoint-4").glob("[cmo]*"):  # Rank 0 alone writes these.
            (launch.path(4) / path.name).exists() or os.link(path, launch.path(4) / path.name)
        return train(job, Launch(tmp_path / "rest", launch.path(4))).batches == whole.since(4)

    assert on_ranks(job, both) == ([True, True], [])


def test_a_damaged_file_of_one_rank_is_passed_over(tmp_path):
    job, launch = Job(ranks=2, max_steps=9), Launch(tmp_path, save_at=(4,))
    whole, _ = start(train, job, launch)
    (launch.path(4) / "shimkit_loader_0_rank_1.bin").write_bytes(b"PK")
    said = failed_saves.assert_resumes_at(train, job, launch.path(4), 4, whole)
    assert any("is damaged" in each for each in said)
