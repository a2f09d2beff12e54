"""Checkpoints of `Trainer` that are unfinished, stale, or could not be written."""

import os

import pytest

import shimkit
from support import failed_saves
from support.resume import Job, Launch, on_ranks, start
from support.resume_transformers import train


@pytest.fixture(autouse=True)
def _with_all_files():
    shimkit.enable("exact-resume")


@pytest.mark.parametrize("code", [failed_saves.FULL, failed_saves.READ_ONLY], ids=os.strerror)
def test_a_failed_save_harms_nothing(code, tmp_path):
    failed_saves.assert_a_failed_save_harms_nothing(train, Job(), tmp_path, code)


def test_it_goes_on_without_our_files(tmp_path):
    failed_saves.assert_goes_on_without_our_files(train, Job(ranks=2), tmp_path)


def test_stale_files_do_not_count(tmp_path):
    failed_saves.assert_stale_files_do_not_count(train, Job("shuffle", ranks=2), tmp_path)


@pytest.mark.parametrize("name", ["trainer_state.json", "optimizer.pt", "model.safetensors"])
def test_the_newest_checkpoint_is_cut_short_on_one_node(name, tmp_path):
    shimkit.disable("exact-resume")
    job = Job("table", ranks=2, max_steps=9, habits=("two-nodes",))

    def on_each_node(**options):
        return lambda: train(job, Launch(tmp_path / os.environ["GROUP_RANK"], **options))

    whole, _ = on_ranks(job, on_each_node(save_at=(3, 6)))
    for step in (6, 9):
        damaged = tmp_path / "1" / f"checkpoint-{step}" / name
        if damaged.exists():
            damaged.write_bytes(damaged.read_bytes()[:-40])
    rest, _ = on_ranks(job, on_each_node(resume=True))
    assert [trace.batches for trace in rest] == [trace.since(3) for trace in whole]


@pytest.mark.parametrize("data", ["filter", "table"])
@pytest.mark.parametrize("sizes", [(4, 2), (2, 4)], ids=str)
def test_the_same_global_batch_with_another_accumulation(sizes, data, tmp_path):
    first, second = (Job(data, batch_size=n, accumulation=4 // n, max_steps=30) for n in sizes)
    launch = Launch(tmp_path, save_at=(6,))
    (whole,), _ = start(train, first, launch)
    (rest,), _ = start(train, second, Launch(tmp_path / "rest", launch.path(6)))
    assert [row for _, rows in rest.batches for row in rows] == [
        row for _, rows in whole.since(6) for row in rows
    ]
