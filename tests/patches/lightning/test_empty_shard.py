import copy
import functools
import pickle
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._shards.empty_shard import SPIN_PASSES
from support import shards
from support.patches import assert_three_ways
from support.shards import Passes, assert_reported, completed, row, unguarded

NAME = "Lightning"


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
        devices=2,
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


def test_reproducer():
    assert_three_ways("lightning-empty-shard", affected=True)


@pytest.mark.parametrize(("pl", "empty"), [(lightning.pytorch, 0), (pytorch_lightning, 1)])
def test_one_empty_rank(pl, empty):
    def job(rank):
        return fit(stream(0 if rank == empty else 2), pl=pl, enable_checkpointing=True)

    assert_reported(run_ranks(job)[empty], NAME, empty, 0)
    assert not list(Path().rglob("*.ckpt"))
    shards.assert_stuck(unguarded(job, shards.HANG))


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

    assert_reported(run_ranks(job)[empty], NAME, empty, epoch)
    shards.assert_stuck(unguarded(job, shards.HANG))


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
    for rank, outcome in enumerate(run_ranks(ALL_EMPTY[case])):
        assert_reported(outcome, NAME, rank, 0)
    assert results_of(unguarded(ALL_EMPTY[case])) == [0, 0]


@pytest.mark.parametrize(("sizes", "epoch"), [((0,), 0), ((2, 0), SPIN_PASSES)])
def test_a_spin_under_max_steps(sizes, epoch):
    def job(rank):
        return fit(stream(*sizes), max_steps=9)

    for rank, outcome in enumerate(run_ranks(job)):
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

    for outcome in run_ranks(job):
        assert outcome.error == "EmptyShardError", outcome
        assert "never rewinds" in outcome.value
    off = unguarded(job)[0]
    assert off.error == "TimeoutError" if "max_steps" in limit else off[:2] == ("returned", 3)


LOADERS = {
    "table": functools.partial(table, shuffle=True),
    "stream": functools.partial(stream, 3),
    "cursor": functools.partial(Cursor, rewinds=True),
    "torchdata": lambda: StatefulDataLoader([row(index) for index in range(6)]),
}


@pytest.mark.parametrize("limit", [{"max_epochs": 4}, {"max_steps": 9}], ids=str)
@pytest.mark.parametrize("saved", [{}, {"every_n_train_steps": 3}], ids=["epoch end", "last step"])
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
    outcome = run_ranks(lambda rank: fit(stream(0 if rank else 3), resume="step=3.ckpt"))[1]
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


VALID = {
    "uneven shards": (lambda rank: fit(stream(2 if rank else 4), max_steps=12), 12),
    "tiny shards": (lambda rank: fit(stream(1)), 3),
    "one-shot": (lambda rank: fit({"x": torch.ones(1, 1)} for _ in range(2)), 2),
    "all pause together": (lambda rank: fit(stream(2, 0, 0, 2), max_steps=6), 6),
    "dataloader_iter": (lambda rank: fit(table(), model=ByIterator()), 9),
    "empty validation": (lambda rank: fit(stream(2), model=Validating(), validation=stream(0)), 6),
    "no batches asked for": (lambda rank: fit(stream(0), limit_train_batches=0), 0),
    "no epochs asked for": (lambda rank: fit(table(0), max_epochs=0), 0),
    "zero length allowed": (lambda rank: fit(stream(0), model=Allowing()), 0),
    "validation on one rank": (validated_on_one_rank, 6),
}


@pytest.mark.parametrize("case", VALID)
def test_valid_runs_complete(case):
    job, steps = VALID[case]
    assert completed(job) == [steps, steps]


def test_a_rank_that_is_allowed_no_training_batch_is_left_alone():
    def job(rank):
        rows = table(0 if rank else 2)
        return fitted(rows, model=Allowing(), use_distributed_sampler=False).global_step

    # Keeping the peer out of collectives is then up to the user, and this model does not.
    assert run_ranks(job)[1][:2] == ("returned", 0)


def test_a_slow_peer_is_waited_for():
    with shards.short_patience(1):
        assert completed(lambda r: fit(stream(2, 0, pause_when_empty=2 * r), max_epochs=2)) == [
            2,
            2,
        ]


def test_a_loader_from_accelerate_inside_gives_one_report():
    def job(rank):
        config = DataLoaderConfiguration(dispatch_batches=False)
        return fit(Accelerator(cpu=True, dataloader_config=config).prepare(stream(0)))

    for rank, outcome in enumerate(run_ranks(job)):
        assert_reported(outcome, NAME, rank, 0)


def test_a_healthy_run_is_bit_identical():
    def job(rank):
        trainer = fitted(stream(5), accumulate_grad_batches=2)
        state = pickle.loads(pickle.dumps(copy.deepcopy(trainer.fit_loop.state_dict())))
        return shards.fingerprint(trainer.model), state, sorted(vars(trainer))

    shards.assert_same_when_unguarded(job)


def emptied_later(rank):
    return fit(stream(2, 0 if rank else 2))


def test_torchrun_ends_the_job():
    message = f"{NAME}: empty shard on rank 1 of 2 in epoch 1"
    assert "Rank 0 still has data" in shards.assert_torchrun_fails(
        __file__, "emptied_later", message
    )
