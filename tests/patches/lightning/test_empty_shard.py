import copy
import functools
import pickle
import random
import time
from pathlib import Path
from unittest import mock

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shimkit._loaders.position import KEY
from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._shards.verdict import SPIN_PASSES
from support import resume as oracle
from support import resume_lightning, shards
from support.patches import assert_three_ways, switched
from support.shards import Passes, assert_reported, completed, observe, row, unguarded

NAME = "Lightning"
EVEN = "lightning-even-epochs"


@pytest.fixture(autouse=True)
def _no_pause_before_a_spin_ends():
    with mock.patch("shimkit.patches.lightning.empty_shard._LAST_PAUSE", 0):
        yield


def model_for(pl):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = shards.Net()

        def training_step(self, batch):
            return self.net(batch["x"])["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def on_train_epoch_start(self):
            if self.current_epoch > 2 * SPIN_PASSES:
                raise TimeoutError("spinning")

    return Model


Model = model_for(lightning.pytorch)


def fitted(loader, *, pl=lightning.pytorch, model=None, validation=None, resume=None, **options):
    defaults = {"max_epochs": -1 if "max_steps" in options else 3, "enable_checkpointing": False}
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=torch.distributed.get_world_size(),
        strategy="ddp",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **defaults | options,
    )
    trainer.fit(model or model_for(pl)(), loader, validation, ckpt_path=resume)
    return trainer


def fit(loader, **options):
    steps = fitted(loader, **options).global_step
    torch.distributed.barrier()
    return steps


def stream(*sizes, **options):
    return DataLoader(Passes(*sizes, **options))


def table(size=6, **options):
    return DataLoader([row(index) for index in range(size)], **options)


def saving(**options):
    callback = lightning.pytorch.callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1, **options)
    return {"enable_checkpointing": True, "callbacks": [callback]}


@pytest.mark.filterwarnings("ignore::shimkit.ShimkitWarning")
@pytest.mark.parametrize("patch", ["lightning-empty-shard", EVEN])
def test_reproducer(patch):
    assert_three_ways(patch, affected=True)


@pytest.mark.parametrize(("pl", "empty"), [(lightning.pytorch, 0), (pytorch_lightning, 1)])
def test_one_empty_rank(pl, empty):
    def job(rank):
        return fit(stream(0 if rank == empty else 2), pl=pl, enable_checkpointing=True)

    assert_reported(observe(job).outcomes[empty], NAME, empty, 0)
    assert not list(Path().rglob("*.ckpt"))
    shards.assert_stuck(unguarded(job))


@pytest.mark.parametrize("when", ["from the start", "at a rollover"])
def test_a_filtered_stream(when):
    kept = shards.deals()[when]
    empty, epoch = shards.first_empty(kept)

    def job(rank):
        rows = shards.Dealt(rank, kept)

        class Dealing(Model):
            def on_train_epoch_start(self):
                rows.set_epoch(self.current_epoch)

        return fit(DataLoader(rows), model=Dealing(), max_epochs=epoch + 1)

    assert_reported(observe(job).outcomes[empty], NAME, empty, epoch)
    shards.assert_stuck(unguarded(job))


class Overstated(Passes):
    def __len__(self):
        return 4


class ByIterator(Model):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0])


ALL_EMPTY = {
    "stream": lambda rank: fit(stream(0)),
    "drop_last": lambda rank: fit(table(3, batch_size=4, drop_last=True)),
    "wrong length": lambda rank: fit(DataLoader(Overstated(0))),
    "dataloader_iter": lambda rank: fit(stream(0), model=ByIterator()),
}


@pytest.mark.parametrize("case", ALL_EMPTY)
def test_all_ranks_empty(case):
    for rank, outcome in enumerate(observe(ALL_EMPTY[case]).outcomes):
        assert_reported(outcome, NAME, rank, 0)
    assert results_of(unguarded(ALL_EMPTY[case])) == [0, 0]


@pytest.mark.parametrize(("sizes", "epoch"), [((0,), 0), ((2, 0), SPIN_PASSES)])
def test_a_spin_under_max_steps(sizes, epoch):
    def job(rank):
        return fit(stream(*sizes), max_steps=9)

    for rank, outcome in enumerate(observe(job).outcomes):
        assert_reported(outcome, NAME, rank, epoch)
    assert unguarded(job)[0].error == "TimeoutError"


class Cursor:
    """A stateful loader of 3 batches. It goes on from a loaded position, and may never rewind."""

    def __init__(self, *, rewinds):
        self.rewinds, self.start, self.position = rewinds, 0, 0

    def __iter__(self):
        start, self.start = self.start, 0 if self.rewinds else self.start
        for self.position in range(start + 1, 4):
            yield {"x": torch.tensor([[float(self.position)]])}

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


@pytest.mark.parametrize("limit", [{"max_epochs": 4}, {"max_steps": 9}], ids=str)
def test_a_resumed_loader_that_never_rewinds(limit):
    completed(
        lambda rank: fit(Cursor(rewinds=False), max_epochs=1, **saving(every_n_train_steps=3))
    )

    def job(rank):
        return fit(Cursor(rewinds=False), resume="step=3.ckpt", **limit)

    seen, off = observe(job), unguarded(job)
    if "max_steps" in limit:
        assert all("never rewinds" in outcome.value for outcome in seen.outcomes), seen
        assert off[0].error == "TimeoutError"
    else:
        assert seen.results == results_of(off) == [3, 3]
        assert "no training batch since the resume" in seen.warnings[0]


LOADERS = {
    "table": functools.partial(table, shuffle=True),
    "stream": functools.partial(stream, 3),
    "cursor": functools.partial(Cursor, rewinds=True),
    "torchdata": lambda: StatefulDataLoader([row(index) for index in range(6)]),
}


@pytest.mark.parametrize(
    ("saved", "limit"),
    [({}, {"max_epochs": 4}), ({"every_n_train_steps": 3}, {"max_steps": 9})],
    ids=["epoch end", "last step"],
)
@pytest.mark.parametrize("kind", LOADERS)
def test_a_resume_at_the_end_of_an_epoch_is_bit_identical(kind, saved, limit):
    completed(lambda rank: fit(LOADERS[kind](), max_epochs=1, **saving(**saved)))

    def job(rank):
        trainer = fitted(LOADERS[kind](), resume="step=3.ckpt", **limit)
        assert trainer.global_step > 3
        return shards.fingerprint(trainer.model)

    shards.assert_same_when_unguarded(job)


def test_a_rank_that_is_empty_after_a_resume():
    completed(lambda rank: fit(stream(3), max_epochs=1, **saving()))
    outcome = observe(lambda rank: fit(stream(0 if rank else 3), resume="step=3.ckpt")).outcomes[1]
    assert outcome.error == "EmptyShardError", outcome


class Validating(Model):
    def validation_step(self, batch):
        self.net(batch["x"])

    def on_validation_model_eval(self):
        """Stay in train mode."""


class Allowing(Validating):
    def __init__(self):
        super().__init__()
        self.allow_zero_length_dataloader_with_multiple_devices = True


def validated_on_one_rank(rank):
    options = {"use_distributed_sampler": False, "num_sanity_val_steps": 0}
    return fit(table(2), model=Allowing(), validation=Passes(0 if rank else 1), **options)


class Scalable(Model):
    batch_size = 2

    def train_dataloader(self):
        return table(16, batch_size=self.batch_size, drop_last=True)


def scaled(rank):
    """The Tuner, which supports only one device, doubles the size until no batch is left."""
    trainer = lightning.pytorch.Trainer(devices=1, default_root_dir=str(rank), logger=False)
    return Tuner(trainer).scale_batch_size(Scalable(), init_val=8, max_trials=4) >= 16


VALID = {
    "tiny shards": (lambda rank: fit(stream(1)), 3),
    "one-shot": (lambda rank: fit({"x": torch.ones(1, 1)} for _ in range(2)), 2),
    "all pause together": (lambda rank: fit(stream(2, 0, 0, 2), max_steps=6), 6),
    "dataloader_iter": (lambda rank: fit(table(), model=ByIterator()), 9),
    "empty validation": (lambda rank: fit(stream(2), model=Validating(), validation=stream(0)), 6),
    "no batches asked for": (lambda rank: fit(stream(0), limit_train_batches=0), 0),
    "no epochs asked for": (lambda rank: fit(table(0), max_epochs=0), 0),
    "zero length allowed": (lambda rank: fit(stream(0), model=Allowing()), 0),
    "validation on one rank": (validated_on_one_rank, 6),
    "a buffer that is empty at first": (lambda rank: fit(stream(0, 2)), 4),
    "scale_batch_size": (scaled, True),
}


@pytest.mark.parametrize("on", [[], [EVEN]])
@pytest.mark.parametrize("case", VALID)
def test_valid_runs_complete(case, on):
    job, steps = VALID[case]
    with switched(on=on), shards.without_timers():
        seen = observe(job)
    assert seen.results == [steps, steps]
    assert bool(seen.warnings) == ("empty at first" in case)


def test_a_rank_that_is_allowed_no_training_batch_is_left_alone():
    def job(rank):
        rows = table(0 if rank else 2)
        return fitted(rows, model=Allowing(), use_distributed_sampler=False).global_step

    # Keeping the peer out of collectives is then up to the user, and this model does not.
    assert run_ranks(job)[1][:2] == ("returned", 0)


def test_a_slow_peer_is_waited_for():
    def job(rank):
        return fit(stream(2, 0, pause_when_empty=rank / 2), max_epochs=2, **saving())

    with shards.fast_clock():
        assert completed(job) == [2, 2]


class Syncing(Model):
    def validation_step(self, batch):
        self.log("loss", self.net(batch["x"])["loss"], sync_dist=True, batch_size=1)


class Buffered(Validating):
    """DDP broadcasts its buffer ahead of a forward pass."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(1))


UNEVEN = {
    "checkpoints": saving,
    "validation": lambda: {"model": Syncing(), "validation": stream(1)},
    "validation with a buffer": lambda: {"model": Buffered(), "validation": stream(1)},
    "accumulation": lambda: {"accumulate_grad_batches": 4, **saving()},
    "neither": lambda: {"max_epochs": 1},
}


def uneven(case):
    """Three files give the ranks 12, 12 and 6 batches."""
    return lambda rank: fit(stream(6 if rank == 2 else 12), **{"max_epochs": 2} | UNEVEN[case]())


@pytest.mark.parametrize("case", UNEVEN)
def test_the_rank_that_runs_out_raises(case):
    outcome = observe(uneven(case), 3).outcomes[2]
    assert_reported(outcome, NAME, 2, 0, "uneven", ranks=3)
    assert f"last ran out at step {2 if case == 'accumulation' else 6}, in epoch 0" in outcome.value
    assert "SHIMKIT_ENABLE=lightning-even-epochs" in outcome.value


@pytest.mark.parametrize("case", UNEVEN)
def test_even_epochs_finishes_the_job(case):
    with switched(on=[EVEN]):
        seen = observe(uneven(case), 3)
    assert seen.results == [{"accumulation": 4, "neither": 6}.get(case, 12)] * 3
    (warning,) = seen.warnings
    assert "rank 2 ran out after 6 batches" in warning


def test_a_peer_that_is_slow_to_go_on_is_still_named():
    class Slow(Model):
        def on_train_batch_end(self, *args):
            time.sleep(3 if (self.global_rank, self.global_step) == (0, 1) else 0)

    with mock.patch("shimkit._shards.peers._SILENT_FOR", 2.5):
        seen = observe(lambda rank: fit(stream(1 if rank else 2), model=Slow(), **saving()))
    assert_reported(seen.outcomes[1], NAME, 1, 0, "uneven")


def test_the_uneven_job_hangs_without_the_guard():
    shards.assert_stuck(unguarded(uneven("checkpoints"), ranks=3))


def test_loaders_of_different_lengths():
    def job(rank):
        return fit(table(2 if rank == 0 else 5), use_distributed_sampler=False, **saving())

    assert_reported(observe(job).outcomes[0], NAME, 0, 0, "uneven")
    with switched(on=[EVEN]):
        seen = observe(job)
    assert seen.results == [6, 6]
    assert "at least 3 more" in seen.warnings[0]


def drifting(rank):
    return fit(stream(2 if rank else 4), max_steps=12)


def test_ranks_that_drift_get_one_warning():
    shards.assert_drift_gets_one_warning(drifting, NAME, steps=12)


@pytest.mark.parametrize("drifts", [False, True])
def test_send_and_recv_make_no_rank_wait(drifts):
    class Collecting(Syncing):
        def on_train_batch_end(self, *args):
            shards.collect_on_rank_0()

    def job(rank):
        options = {"val_check_interval": 2, "check_val_every_n_epoch": None} if drifts else saving()
        rows = stream(3 if drifts and rank else 2)
        return fit(rows, model=Collecting(), validation=stream(3), max_steps=6, **options)

    with shards.without_timers():
        assert observe(job, 3).results == [6] * 3


def random_job(seed):
    generator = random.Random(seed)
    sizes = shards.random_passes(generator)
    options = generator.choice([{"max_epochs": 3}, {"max_steps": 7}])
    options["accumulate_grad_batches"] = generator.choice([1, 1, 2])
    more = (
        UNEVEN[generator.choice(["checkpoints", "validation"])]
        if generator.random() < 0.4
        else dict
    )
    return lambda rank: fit(stream(*sizes[rank]), **options, **more())


@pytest.mark.parametrize("seed", range(10))
def test_random_jobs_follow_the_rule(seed):
    shards.assert_follows_the_rule(random_job(seed), must_raise=True)


@pytest.mark.parametrize(("batches", "fault"), [(0, "empty"), (1, "uneven")])
def test_a_validation_shard_that_strands_its_peer(batches, fault):
    class Gathering(Model):
        def validation_step(self, batch):
            self.all_gather(batch["x"])

    def job(rank):
        return fit(stream(2), model=Gathering(), validation=stream(batches if rank else 2))

    outcome = observe(job).outcomes[1]
    assert_reported(outcome, NAME, 1, 0, fault)
    assert "Its evaluation" in outcome.value


def test_a_buffer_broadcast_may_pair_with_the_next_step():
    def job(rank):
        options = {"val_check_interval": 2, "num_sanity_val_steps": 0, "max_epochs": 1}
        return fit(stream(3), model=Buffered(), validation=stream(0 if rank else 1), **options)

    with switched(off=["lightning-uneven-keys"]):
        off = unguarded(job)
        if all(outcome.kind == "returned" for outcome in off):
            assert observe(job).results == [3, 3]
        else:  # Newer releases broadcast something else first.
            assert observe(job, until_warned=True).is_named


def test_the_guard_outlasts_lr_find_inside_the_fit():
    class Finder(lightning.pytorch.callbacks.LearningRateFinder):
        def on_fit_start(self, trainer, module):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 0:
                self.lr_find(trainer, module)
                module.has_searched = True

    class Rows(Passes):
        def __iter__(self):
            short = self.model.current_epoch > 1 and getattr(self.model, "has_searched", False)
            return iter([row(1)] * (1 if short and self.model.global_rank else 3))

    def job(rank):
        rows = Rows()
        rows.model = Model()
        finder = Finder(num_training_steps=3, update_attr=False)
        return fit(DataLoader(rows), model=rows.model, callbacks=[finder])

    assert_reported(observe(job).outcomes[1], NAME, 1, 2, "uneven")


def test_a_loader_from_accelerate_inside_gives_one_report():
    def job(rank):
        config = DataLoaderConfiguration(dispatch_batches=False)
        return fit(Accelerator(cpu=True, dataloader_config=config).prepare(stream(0)))

    for rank, outcome in enumerate(observe(job).outcomes):
        assert_reported(outcome, NAME, rank, 0)


def test_a_healthy_run_is_bit_identical():
    def upstreams_part(state):
        """The resume patches' entry names the launch, and the patches in force."""
        if not isinstance(state, dict):
            return state
        return {key: upstreams_part(value) for key, value in state.items() if key != KEY}

    def job(rank):
        trainer = fitted(stream(5), accumulate_grad_batches=2)
        state = pickle.loads(pickle.dumps(copy.deepcopy(trainer.fit_loop.state_dict())))
        return shards.fingerprint(trainer.model), upstreams_part(state), sorted(vars(trainer))

    shards.assert_same_when_unguarded(job)
    with switched(on=[EVEN]):
        shards.assert_same_when_unguarded(job)


@pytest.mark.parametrize(
    "job",
    [
        oracle.Job("shuffle", ranks=2, habits=("set-epoch",)),
        oracle.Job(ranks=2, habits=("after-epoch", "max-epochs")),
    ],
    ids=repr,
)
def test_even_epochs_keeps_a_resume_exact(job, monkeypatch):
    monkeypatch.setattr(resume_lightning, "dataset", shards.uneven_stream(oracle.ROWS // 2))
    job = job.but(habits=(*job.habits, "is-mended"))  # Without shimkit, rank 0 reads on.
    with switched(on=[EVEN, "exact-resume"]):
        oracle.assert_resumes(resume_lightning.train, job, weights=True, says=["Uneven shards"])
