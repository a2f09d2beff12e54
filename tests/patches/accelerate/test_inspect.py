"""What `shimkit inspect` says of `save_state`'s folders is what a resume then does."""

import os
import shutil

from support.inspection import assert_verdicts, inspect, save
from support.resume import Job
from support.resume_accelerate import train


def test_a_rank_whose_file_is_lost_replays(tmp_path):
    def damage(folder):
        os.truncate(folder / "shimkit_loader_0_rank_1.bin", 10)

    (record,) = assert_verdicts(train, Job(ranks=2), tmp_path, {5: "exact"}, damage=damage)
    assert "lacks the position of rank 1" in record["said"]


def test_without_shimkit(tmp_path):
    expected = {5: "loses rows", 24: "exact"}
    assert_verdicts(train, Job("shuffle"), tmp_path, expected, with_shimkit=False)


def test_without_shimkit_a_dispatchers_state_is_not_trusted(tmp_path):
    job = Job(ranks=2, dispatch=True, max_steps=31)
    _, folders = save(train, job, tmp_path, (5, 30), with_shimkit=False)
    assert [inspect(each)["ok"] for each in folders] == [None, None]


def test_a_plain_loaders_file_counts_only_beside_its_own_save(tmp_path):
    job = Job("table", habits=("plain-loader",))
    assert_verdicts(train, job, tmp_path, {5: "exact", 7: "exact"})
    shutil.copy(tmp_path / "checkpoint-7" / "random_states_0.pkl", tmp_path / "checkpoint-5")
    assert "holds no position" in inspect(tmp_path / "checkpoint-5")["said"]


def test_a_damaged_state(tmp_path):
    def damage(folder):
        os.truncate(folder / "dl_state_dict.bin", 100)

    assert_verdicts(train, Job(), tmp_path, {5: "fails"}, damage=damage)


def test_weights_that_only_a_hook_could_load(tmp_path):
    def damage(folder):
        os.rename(folder / "model.safetensors", folder / "pytorch_lora_weights.safetensors")

    (record,) = assert_verdicts(train, Job(), tmp_path, {5: "unproven"}, damage=damage)
    assert "no model file" in record["said"]
