"""What `shimkit inspect` says of `Trainer`'s checkpoints is what a resume then does."""

import os

import shimkit
from support.inspection import assert_verdicts, inspect, save
from support.resume import Job
from support.resume_transformers import train


def test_each_ranks_position(tmp_path):
    job = Job("table", ranks=2, accumulation=4)
    _, later = assert_verdicts(train, job, tmp_path, {6: "exact", 8: "exact"})
    places = [(each["rank"], each["epoch"], each["rows"]) for each in later["positions"]]
    assert places == [(0, 1, 16), (1, 1, 16)]
    assert later["versions"]["shimkit"] == shimkit.__version__
    assert "transformers-resume-order" in later["patches"]


def test_without_shimkit(tmp_path):
    stream, table = Job(accumulation=4), Job("table", accumulation=4)
    (record,) = assert_verdicts(train, stream, tmp_path / "a", {8: "exact"}, with_shimkit=False)
    assert [(each["epoch"], each["rows"]) for each in record["positions"]] == [(1, 32)]
    assert_verdicts(train, table, tmp_path / "b", {2: "exact", 8: "unproven"}, with_shimkit=False)


def test_a_save_that_was_cut_short(tmp_path):
    def damage(folder):
        name = {"1": "optimizer.pt", "2": "model.safetensors", "3": "trainer_state.json"}
        os.truncate(folder / name[folder.name[-1]], 100)

    expected = dict.fromkeys((1, 2, 3), "fails")
    records = assert_verdicts(train, Job(accumulation=4), tmp_path, expected, damage=damage)
    assert "optimizer.pt is cut short" in records[0]["said"]


def test_a_bookmark(tmp_path):
    shimkit.enable("exact-resume")
    _, (folder,) = save(train, Job(batch_size=1, accumulation=8, max_steps=9), tmp_path, (8,))
    assert inspect(folder)["positions"][0]["way_back"] == "seeks, with exact-resume"
