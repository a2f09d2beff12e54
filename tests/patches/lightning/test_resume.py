import time
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import shimkit
from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._streams.rank_positions import exchanging_positions
from support.patches import assert_three_ways
from support.resume import (
    Job,
    Launch,
    Stateful,
    assert_does_no_harm,
    assert_resumes,
    assert_survives_kills,
    on_ranks,
    resume_changed,
    start,
)
from support.resume_lightning import train, train_with_fabric
from support.resume_samples import assert_samples_resume

EXCHANGE = "shimkit._streams.rank_positions"


@pytest.mark.parametrize(
    "name", ["resume-position", "resume-epoch", "resume-order", "resume-random", "fabric-resume"]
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
    ],
    ids=repr,
)
def test_the_right_rows_by_default(job):
    assert_resumes(train, job, weights=False)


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
def test_a_changed_setting_is_named(tmp_path, trainer, change, named, goes_on):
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


def gathered(position, rank):
    with exchanging_positions(rank, 2) as exchange:
        positions = exchange.gather(position)
        torch.distributed.barrier()
    return positions


def test_a_rank_that_saves_alone_after_an_exception_still_writes():
    def job(rank):
        if rank == 1:
            return torch.distributed.barrier()
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            with pytest.warns(shimkit.ShimkitWarning, match=r"Ranks \[1\] did not join"):
                return gathered({"skip": 1}, rank)

    with mock.patch(f"{EXCHANGE}._SHORT_WAIT_SECONDS", 0):
        assert results_of(run_ranks(job))[0] == {0: {"skip": 1}}


@pytest.mark.filterwarnings("ignore::shimkit.ShimkitWarning")
@pytest.mark.parametrize("alone", [0, 1])
def test_a_save_by_one_rank_leaves_the_next_one_whole(alone):
    def job(rank):
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        saved, resumed = (StatefulDataLoader(Stateful(rank, 2)) for _ in range(2))
        batches = iter(saved)
        next(batches)
        with mock.patch(f"{EXCHANGE}._WAIT_SECONDS", 0):
            fabric.save("alone.ckpt", {"loader": saved}) if rank == alone else fabric.barrier()
        for _ in range(1 + rank):
            next(batches)
        fabric.barrier()
        time.sleep(0.2 * rank)  # So that rank 0 looks before rank 1 has sent anything new.
        fabric.save("all.ckpt", {"loader": saved})
        fabric.load("all.ckpt", {"loader": resumed})
        return int(next(iter(resumed))["row"])

    with mock.patch(f"{EXCHANGE}._SHORT_WAIT_SECONDS", 60):
        assert results_of(run_ranks(job)) == [4, 7]


def test_a_large_position_arrives_and_leaves_no_keys():
    def job(rank):
        store = torch.distributed.distributed_c10d._get_default_store()
        positions = gathered({"state": bytes(9 << 20) * rank}, rank)
        return len(positions[1]["state"]), store.check(["shimkit/at/0/1/0"])

    assert results_of(run_ranks(job))[0] == (9 << 20, False)


def test_a_later_format_is_refused(tmp_path):
    launch = Launch(tmp_path, save_at=(3,))
    start(train, Job(), launch)
    checkpoint = torch.load(launch.path(3), weights_only=True)
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]["shimkit"]["format"] = 2
    torch.save(checkpoint, launch.path(3))
    with pytest.raises(RuntimeError, match="Upgrade shimkit"):
        start(train, Job(), Launch(tmp_path, launch.path(3)))


@pytest.mark.parametrize("name", ["lightning", "fabric"])
def test_stored_checkpoints(name, tmp_path):
    assert_samples_resume(name, tmp_path)
