from pathlib import Path

import pytest
import torch

import shimkit
from support.patches import assert_three_ways
from support.resume import (
    Job,
    Launch,
    assert_does_no_harm,
    assert_resumes,
    assert_survives_kills,
    on_ranks,
    resume_changed,
    start,
)
from support.resume_lightning import train, train_with_fabric
from support.resume_samples import assert_samples_resume


@pytest.mark.parametrize(
    "name",
    ["resume-position", "resume-epoch", "resume-early-setup", "resume-random", "fabric-resume"],
)
def test_three_ways(name):
    assert_three_ways(f"lightning-{name}", affected=True)


@pytest.mark.parametrize(
    "job",
    [
        Job(),
        Job("map", habits=("after-epoch",)),
        Job(ranks=2, habits=("set-epoch", "max-epochs", "after-epoch")),
        Job(workers=2, persistent=True),
        Job("stateless", habits=("before-batch",)),
        Job("table", habits=("before-batch", "estimates-steps")),
        Job("shuffle", habits=("set-epoch", "estimates-steps")),
    ],
    ids=repr,
)
def test_the_right_rows_by_default(job):
    assert_resumes(train, job, weights=False)


@pytest.mark.parametrize(
    ("job", "follows_from_seeds"),
    [
        (Job("table", habits=("unseeded", "max-epochs")), False),
        (Job("table", workers=2, habits=("own-generator", "after-epoch", "max-epochs")), True),
        (Job("table", accumulation=5, habits=("own-generator", "validate")), True),
        (Job("table", ranks=2, workers=1, habits=("seeded-apart", "estimates-steps")), True),
        (Job("table", ranks=2, habits=("weighted-sampler", "before-batch")), False),
        (Job("shuffle", ranks=2, habits=("set-epoch", "after-epoch", "max-epochs")), True),
        (Job("shuffle", workers=2, persistent=True, habits=("set-epoch",)), True),
        (Job("stateless", habits=("estimates-steps",)), True),
    ],
    ids=repr,
)
def test_a_plain_loader_has_the_right_rows_by_default(job, follows_from_seeds):
    job = job.but(habits=(*job.habits, "plain-loader"))
    assert_resumes(train, job, weights=False, order=follows_from_seeds)


@pytest.mark.parametrize(
    "job",
    [
        Job("shuffle", habits=("set-epoch", "after-epoch")),
        Job("shuffle", habits=("set-epoch", "after-epoch", "max-epochs")),
        Job("shuffle", ranks=2, workers=1, habits=("set-epoch",)),
        Job("stateful", accumulation=5, habits=("validate",)),
        Job(habits=("after-validation", "max-epochs")),
        Job("table", habits=("after-epoch", "max-epochs")),
        Job("table", ranks=2),
        Job("table", habits=("plain-loader",)),
        Job("table", habits=("torch-sampler",)),
        Job("table", ranks=2, habits=("torch-sampler", "after-epoch")),
    ],
    ids=repr,
)
def test_the_same_weights_with_exact_resume(job):
    shimkit.enable("exact-resume")
    assert_resumes(train, job, weights=True)


@pytest.mark.parametrize(
    "job",
    [
        Job(),
        Job(ranks=2, habits=("after-epoch", "lockstep")),
        Job("table", ranks=2, accumulation=2),
    ],
    ids=repr,
)
def test_fabric_has_the_right_rows_by_default(job):
    assert_resumes(train_with_fabric, job, weights=False)


@pytest.mark.parametrize(
    "job",
    [
        Job("shuffle", ranks=2, habits=("set-epoch",)),
        Job("map", workers=2, persistent=True, habits=("set-epoch", "after-epoch")),
    ],
    ids=repr,
)
def test_fabric_has_the_same_weights_with_exact_resume(job):
    shimkit.enable("exact-resume")
    assert_resumes(train_with_fabric, job, weights=True)


@pytest.mark.parametrize("trainer", [train, train_with_fabric])
def test_a_killed_job(trainer, tmp_path):
    shimkit.enable("exact-resume")
    assert_survives_kills(trainer, Job("shuffle", ranks=2, habits=("set-epoch",)), tmp_path)


@pytest.mark.parametrize("trainer", [train, train_with_fabric])
def test_no_harm(trainer, tmp_path):
    assert_does_no_harm(trainer, Job(ranks=2), tmp_path)


@pytest.mark.parametrize("trainer", [train, train_with_fabric])
@pytest.mark.parametrize(
    ("change", "named", "goes_on"),
    [
        ({"ranks": 2}, "world size was 1 and is now 2", True),
        ({"batch_size": 2}, "batch size was 4 and is now 2", True),
        ({"workers": 1}, "number of workers was 0 and is now 1", False),
    ],
)
def test_a_changed_setting_is_named_where_it_is_not_followed(
    tmp_path, trainer, change, named, goes_on
):
    shimkit.disable("lightning-resume-layout")
    went_on, said = resume_changed(trainer, Job("plain"), tmp_path, **change)
    assert went_on == goes_on
    assert said
    assert all(named in each for each in said)


@pytest.mark.parametrize("stop", [10, 24, 30])
def test_extending_a_run_from_its_last_checkpoint(tmp_path, stop):
    shimkit.enable("exact-resume")
    job, launch = Job("shuffle", habits=("set-epoch",)), Launch(tmp_path)

    def both():
        whole = train(job, launch)
        train(job, launch, max_steps=stop, enable_checkpointing=True)
        (last,) = Path("checkpoints").iterdir()
        assert train(job, Launch(tmp_path, last)) == (whole.since(stop), whole.weights)

    assert on_ranks(job, both)[1] == []


@pytest.mark.parametrize("stop", [10, 24])
def test_saving_after_fit_has_returned(tmp_path, stop):
    job, launch = Job(habits=("set-epoch", "after-fit")), Launch(tmp_path)

    def both():
        whole = train(job, launch)
        train(job, launch, max_steps=stop)
        assert train(job, Launch(tmp_path, launch.path(stop))).batches == whole.since(stop)

    assert on_ranks(job, both)[1] == []


@pytest.mark.parametrize("habits", [(), ("after-epoch",), ("after-epoch", "max-epochs")], ids=str)
def test_epochs_that_limit_train_batches_cuts_short(habits):
    def limited(job, launch):
        return train(job.but(batch_size=2), launch, limit_train_batches=24)

    assert_resumes(limited, Job(habits=habits), weights=False)


def test_a_later_format_is_refused(tmp_path):
    launch = Launch(tmp_path, save_at=(3,))
    start(train, Job(), launch)
    checkpoint = torch.load(launch.path(3), weights_only=True)
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]["shimkit"]["format"] = 3
    torch.save(checkpoint, launch.path(3))
    with pytest.raises(RuntimeError, match="Upgrade shimkit"):
        start(train, Job(), Launch(tmp_path, launch.path(3)))


@pytest.mark.parametrize("name", ["lightning", "fabric"])
def test_stored_checkpoints(name, tmp_path):
    assert_samples_resume(name, tmp_path)
