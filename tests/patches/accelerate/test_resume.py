import contextlib
import itertools
import os
from unittest import mock

import accelerate
import pytest
from packaging.version import Version
from torch.utils.data import DataLoader

import shimkit
from support.patches import assert_three_ways, switched
from support.resume import (
    BATCHES,
    Job,
    assert_does_no_harm,
    assert_resumes,
    assert_survives_kills,
    dataset,
    on_ranks,
    resume_changed,
)
from support.resume_accelerate import train
from support.resume_samples import assert_samples_resume


@pytest.mark.parametrize(
    "name", ["resume-look-ahead", "resume-epoch", "resume-ranks", "resume-order"]
)
def test_three_ways(name):
    assert_three_ways(f"accelerate-{name}", affected=True)


def test_skip_epoch_three_ways():
    affected = Version(accelerate.__version__) < Version("1.15")
    assert_three_ways("accelerate-skip-epoch", affected=affected)


@pytest.mark.parametrize(
    "job",
    [
        Job(),
        Job("map", dispatch=True, accumulation=5, habits=("set-epoch",)),
        Job("stateless", ranks=2, habits=("after-epoch",)),
        Job("stateful", ranks=2, dispatch=True, habits=("set-epoch", "after-epoch")),
        Job("ragged", ranks=2, dispatch=True, habits=("set-epoch",)),
        Job(ranks=2, accumulation=2),
        Job(ranks=2, workers=2, dispatch=True),
        Job(workers=2, persistent=True),
        Job("table"),
        Job("table", habits=("torch-sampler",)),
        Job("table", ranks=2, habits=("torch-sampler", "after-epoch")),
        Job("shuffle", ranks=2, habits=("two-nodes",)),
        Job("shuffle", workers=1, dispatch=True),
    ],
    ids=repr,
)
def test_the_same_weights_by_default(job):
    error = "_sampler_iter_yielded" * bool(job.workers and accelerate.__version__ == "1.0.0")
    assert_resumes(train, job, weights=True, crashes_with=error, may_say=["so this pass is empty"])


@pytest.mark.parametrize(
    "job",
    [
        Job("table", habits=("torch-sampler", "set-epoch", "unseeded")),
        Job("table", workers=2, persistent=True, habits=("torch-sampler",)),
        Job("table", ranks=2, habits=("torch-sampler", "seeded-apart", "after-epoch")),
        Job("table", ranks=2, accumulation=2, habits=("set-epoch",)),
        Job("shuffle", ranks=2, dispatch=True),
    ],
    ids=repr,
)
def test_a_plain_loader_with_skip_first_batches(job):
    assert_resumes(train, job.but(habits=(*job.habits, "plain-loader")), weights=True)


@pytest.mark.parametrize(
    "job", [Job(ranks=2), Job("table", ranks=2, habits=("torch-sampler", "plain-loader"))], ids=repr
)
def test_only_the_main_process_saves(job):
    job = job.but(habits=(*job.habits, "main-saves"))
    assert_resumes(train, job, weights=False, may_say=["lacks the position of rank 1"])


def test_a_killed_job(tmp_path):
    assert_survives_kills(train, Job("shuffle", ranks=2, dispatch=True), tmp_path)


@pytest.mark.parametrize("job", [Job(), Job("ragged", ranks=2, dispatch=True)], ids=repr)
def test_no_harm(job, tmp_path):
    assert_does_no_harm(train, job, tmp_path)


@pytest.mark.parametrize(
    ("change", "named", "goes_on"),
    [
        ({"ranks": 2}, "world size was 1 and is now 2", True),
        ({"batch_size": 2}, "batch size was 4 and is now 2", True),
        ({"workers": 1}, "number of workers was 0 and is now 1", False),
    ],
)
def test_a_changed_setting_is_named_where_it_is_not_followed(tmp_path, change, named, goes_on):
    shimkit.disable("accelerate-resume-layout")
    went_on, said = resume_changed(train, Job(dispatch=True), tmp_path, **change)
    assert went_on == goes_on
    assert said
    assert all(named in each for each in said)


def prepared(data="plain", **options):
    config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, **options)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    return accelerator, accelerator.prepare(DataLoader(dataset(Job(data)), batch_size=4))


def rows(batches, count=None):
    return [batch["row"].tolist() for batch in itertools.islice(batches, count)]


def test_a_look_at_the_data_after_the_load_loses_nothing():
    def job():
        accelerator, loader = prepared()
        batches = iter(loader)
        rows(batches, 5)
        accelerator.save_state("saved")
        rest = rows(batches)
        accelerator, loader = prepared()
        accelerator.load_state("saved")
        next(iter(loader))
        assert rows(loader) == rest

    on_ranks(Job(), job)


def test_rolling_back_to_an_earlier_epoch():
    def job():
        accelerator, loader = prepared()
        batches = iter(loader)
        rows(batches, 5)
        accelerator.save_state("saved")
        rest = [rows(batches), rows(loader)]
        accelerator.load_state("saved")
        assert [rows(loader), rows(loader)] == rest

    on_ranks(Job(), job)


@pytest.mark.parametrize("data", ["table", "stateful", "plain"])
def test_going_back_to_an_epoch_whose_loop_had_ended_is_as_without_shimkit(data):
    def job():
        accelerator, loader = prepared(data, dispatch_batches=False)
        rows(loader)
        accelerator.save_state("saved")
        accelerator, loader = prepared(data, dispatch_batches=False)
        with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
            accelerator.load_state("saved")
        loader.set_epoch(0)
        with contextlib.suppress(UnboundLocalError):  # For no batch, old releases raise this,
            return len([batch for batch in loader if batch])  # or yield None.
        return 0

    with switched(off=["all"]):
        upstream, _ = on_ranks(Job(), job)
    assert on_ranks(Job(), job)[0] == upstream == [0 if data == "plain" else BATCHES]


def test_epochs_that_are_cut_short_start_at_the_beginning():
    def job():
        _, loader = prepared()
        batches = iter(loader)
        first, state = rows(batches, 3), loader.state_dict()
        _, loader = prepared()
        loader.load_state_dict(state)
        assert rows(loader, 7) == rows(batches, 7)
        assert rows(loader, 3) == first

    on_ranks(Job(), job)


def test_stored_checkpoints(tmp_path):
    assert_samples_resume("accelerate", tmp_path)
