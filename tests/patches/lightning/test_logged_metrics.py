"""`self.log` with unequal counts, empty batches and uneven keys, on real Gloo ranks."""

import math
import random
import statistics

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
import torch._dynamo  # Or each forked rank would import it for its optimiser.
import torch.distributed as dist
import torchmetrics
from torch.utils.data import DataLoader, IterableDataset

from shimkit._rigs.lightning_logging import logging_module, quiet_trainer, training_module
from support.absent_losses import Waits
from support.padding import on_ranks, same_with_and_without
from support.patches import assert_three_ways, switched

IDS = [
    "lightning-synced-mean",
    "lightning-empty-batch",
    "lightning-uneven-keys",
    "lightning-training-keys",
]
pl = lightning.pytorch
both_packages = pytest.mark.parametrize(
    "pl", [lightning.pytorch, pytorch_lightning], ids=["lightning", "pytorch_lightning"]
)


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def loader(batches, *, sized=False):
    return DataLoader(batches if sized else Stream(batches), batch_size=None)


def allowing_empty(module):
    module.allow_zero_length_dataloader_with_multiple_devices = True
    return module


def validated(module, loaders, pl=pl, method="validate"):
    outputs = getattr(quiet_trainer(pl), method)(allowing_empty(module), loaders, verbose=False)
    return {key: value for each in outputs for key, value in each.items()}


def trainable(base, *, buffers=False):
    class Trainable(base):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
            self.norm = torch.nn.BatchNorm1d(1) if buffers else torch.nn.Identity()
            allowing_empty(self)

        def training_step(self, batch):
            return self.norm(self.layer(batch)).square().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    return Trainable


def training_batches(count=2):
    return [torch.tensor([[1.0], [2.0]])] * count


@pytest.mark.parametrize("patch_id", IDS)
def test_three_ways(patch_id):
    assert_three_ways(patch_id, affected=True)


def random_case(seed, ranks):
    """Return each loader's batches on each rank. Any batch, key, loader or rank may be empty."""
    rng = random.Random(seed)

    def batch():
        keys = rng.sample("abc", rng.randint(0, 3))
        return {key: [float(rng.randint(1, 9)) for _ in range(rng.randint(0, 3))] for key in keys}

    idle = rng.randrange(2 * ranks)
    return [
        [[batch() for _ in range(rng.randint(0, 2) * (rank != idle))] for rank in range(ranks)]
        for _ in range(rng.randint(1, 3))
    ]


def by_hand(case):
    rows = {}
    for index, by_rank in enumerate(case):
        suffix = f"/dataloader_idx_{index}" if len(case) > 1 else ""
        for key, values in (item for each in by_rank for batch in each for item in batch.items()):
            rows.setdefault(key + suffix, []).extend(values)
    return {key: statistics.fmean(values) if values else math.nan for key, values in rows.items()}


@pytest.mark.parametrize(("pl", "ranks"), [(lightning.pytorch, 3), (pytorch_lightning, 2)])
def test_every_rank_gets_the_mean_of_the_real_rows(pl, ranks):
    cases = [random_case(seed, ranks) for seed in range(12 * ranks, 12 * ranks + 12)]

    def rank(index):
        return [
            validated(
                logging_module(pl)(),
                [loader(by_rank[index], sized=seed % 2) for by_rank in case],
                pl,
                "test" if seed % 3 else "validate",
            )
            for seed, case in enumerate(cases)
        ]

    for results in on_ranks(rank, ranks):
        assert results == [pytest.approx(by_hand(case), nan_ok=True) for case in cases]


@pytest.mark.parametrize("sized", [False, True])
def test_other_reductions_dtypes_and_torchmetrics_objects_with_an_empty_rank(sized):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()
            self.more = torchmetrics.MetricCollection([torchmetrics.classification.BinaryAUROC()])

        def validation_step(self, value, batch_idx, dataloader_idx=0):
            for reduction in ("min", "max", "sum"):
                self.log(reduction, value, reduce_fx=reduction, sync_dist=True)
            self.log("double", torch.tensor([value]).double(), sync_dist=True, batch_size=1)
            self.mean.update(value)
            self.more.update(torch.tensor([0.2, 0.8]), torch.tensor([0, 1]))
            self.log("mean", self.mean)
            self.log_dict(self.more)

    def rank(index):
        own = [[[-1.0, -3.0], [-5.0]], [[], []]][index]
        return [validated(Model(), [loader(each, sized=sized) for each in own[:n]]) for n in (1, 2)]

    expected = {"min": -3, "max": -1, "sum": -4, "double": -2, "mean": -2, "BinaryAUROC": 1}
    for one_loader, two_loaders in on_ranks(rank):
        assert one_loader == expected
        # As in one process, a metric that two loaders share goes on accumulating.
        assert [two_loaders[f"mean/dataloader_idx_{index}"] for index in (0, 1)] == [-2, -3]


@pytest.mark.parametrize("sized", [False, True])
def test_keys_and_metrics_in_an_epoch_end_hook(sized):
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.mean, self.seen = torchmetrics.MeanMetric(), []

        def validation_step(self, name):
            self.mean.update(len(name))
            self.seen.append(name)

        def on_validation_epoch_end(self):
            self.log("mean", self.mean.compute())
            for name in self.seen:
                self.log(name, float(len(name)), sync_dist=True)

    names = [["a", "bbb"], [], ["bbb", "ccccc", "a"]]
    results = on_ranks(lambda index: validated(Model(), loader(names[index], sized=sized)), 3)
    assert results == [pytest.approx({"mean": 2.6, "a": 1, "bbb": 3, "ccccc": 5})] * 3


@both_packages
@pytest.mark.parametrize(
    ("sized", "options"),
    [(False, {}), (True, {"val_check_interval": 0.5, "num_sanity_val_steps": 0})],
    ids=["stream", "length-0"],
)
def test_checkpointing_and_early_stopping_see_one_value(pl, sized, options):
    def rank(index):
        checkpoint = pl.callbacks.ModelCheckpoint(".", monitor="x")
        stopping = pl.callbacks.EarlyStopping("x", patience=2)
        trainer = quiet_trainer(
            pl, max_epochs=9, enable_checkpointing=True, callbacks=[checkpoint, stopping], **options
        )
        model = trainable(logging_module(pl), buffers=True)()
        batches = [{"x": [1.0, 2.0, 6.0]}] * (index == 1)
        trainer.fit(model, loader(training_batches(), sized=True), loader(batches, sized=sized))
        return float(checkpoint.best_model_score), float(stopping.best_score), trainer.global_step

    assert on_ranks(rank) == [(3, 3, 3 if sized else 6)] * 2


def test_a_key_that_comes_and_goes_between_epochs():
    class Model(trainable(pl.LightningModule)):
        def validation_step(self, _):
            if self.current_epoch % 2 == self.global_rank:
                self.log("x", float(self.current_epoch), sync_dist=True, batch_size=1)

        def on_validation_end(self):
            self.seen.append(float(self.trainer.callback_metrics["x"]))

    def rank(_):
        model = Model()
        model.seen = []
        quiet_trainer(pl, max_epochs=3).fit(model, loader(training_batches()), loader([0]))
        return model.seen

    assert on_ranks(rank) == [[0, 0, 1, 2]] * 2


def test_equal_counts_are_bit_identical_at_the_cost_of_one_collective():
    def rank(index):
        rng = random.Random(index)
        batches = [{key: [rng.random()] * 7 for key in "ab"} for _ in range(3)]
        with Waits() as waits:
            small = validated(logging_module(pl)(), loader(batches))
        huge = validated(logging_module(pl, batch_size=2**25 + 1)(), loader(batches))
        return small, huge, waits.collectives

    with switched(off=IDS):
        unpatched = on_ranks(rank, 3)
    assert on_ranks(rank, 3) == [(small, huge, count + 1) for small, huge, count in unpatched]


def test_a_real_nan_shows_and_a_batch_size_on_the_device_is_not_waited_for():
    class Model(pl.LightningModule):
        def validation_step(self, rows):
            value, count = torch.tensor(rows).mean(), torch.tensor(len(rows))
            with Waits() as waits:
                self.log("x", value, batch_size=count)
            syncs.append(waits.syncs)

    def mean_of(*batches):
        trainer = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        return trainer.validate(Model(), loader(batches), verbose=False)[0]["x"]

    syncs = []
    with switched(off=IDS):
        assert math.isnan(mean_of([], [2.0]))
    assert mean_of([], [2.0]) == 2
    assert syncs[:2] == syncs[2:]
    assert math.isnan(mean_of([], [2.0], [math.nan]))


@pytest.mark.parametrize("options", [{"sync_dist": False}, {"rank_zero_only": True}], ids=str)
@pytest.mark.parametrize("sized", [False, True])
def test_a_job_that_syncs_nothing_does_not_notice(options, sized):
    class Model(trainable(logging_module(pl, **options), buffers=True)):
        hook_calls = 0

        def on_validation_epoch_end(self):
            self.hook_calls += 1

    def rank(index):
        torch.manual_seed(0)
        schedule = {"val_check_interval": 2, "check_val_every_n_epoch": None}
        model, trainer = Model(), quiet_trainer(pl, max_steps=3, num_sanity_val_steps=0, **schedule)
        validation = loader([{"x": [2.0]}] * (index == 0), sized=sized)
        trainer.fit(model, loader(training_batches(9)), validation)
        return trainer.callback_metrics, model.hook_calls, list(model.parameters())

    (full, *_), (empty, hook_calls, _) = same_with_and_without(rank)
    assert (full, empty, hook_calls) == ({"x": 2}, {}, 0 if sized else 1)


def test_ranks_whose_epochs_end_at_different_steps_do_not_wait_for_each_other():
    def rank(index):
        trainer = quiet_trainer(pl, max_steps=6)
        model = trainable(logging_module(pl, sync_dist=False))()
        trainer.fit(model, loader(training_batches(2 + index)), loader([{"x": [1.0 + index]}]))
        return trainer.current_epoch, float(trainer.callback_metrics["x"])

    assert same_with_and_without(rank) == [(3, 1), (2, 2)]


def test_one_rank_may_validate_alone_and_a_group_may_sync_by_itself():
    def rank(index):
        group, batches = dist.new_group([0, 1]), loader([{"x": [1.0 + index]}])
        options = {"sync_dist_group": group} if index < 2 else {"sync_dist": False}
        in_group = validated(logging_module(pl, **options)(), batches)
        if index == 0:
            alone = pl.Trainer(
                accelerator="cpu", devices=1, logger=False, enable_progress_bar=False
            )
            return in_group, alone.validate(logging_module(pl)(), batches, verbose=False)
        return in_group, None

    assert same_with_and_without(rank, 3)[0] == ({"x": 1.5}, [{"x": 1}])


def trained(pl, batches, epochs=2, **options):
    """Return the metrics after each epoch. `batches(epoch)` gives this rank's."""

    class Epochs:
        def __iter__(self):
            return iter(batches(trainer.current_epoch))

    class Model(training_module(pl)):
        def on_train_epoch_end(self):
            seen.append({key: float(value) for key, value in trainer.callback_metrics.items()})

    seen, trainer = [], quiet_trainer(pl, max_epochs=epochs, limit_val_batches=0, **options)
    trainer.fit(Model(), Epochs())
    return seen


@pytest.mark.parametrize(("pl", "ranks"), [(lightning.pytorch, 3), (pytorch_lightning, 2)])
def test_each_key_of_the_training_epoch_keeps_its_own_value(pl, ranks):
    def batches(rank, epoch):
        rng = random.Random(f"{rank} {epoch}")
        keys = [rng.sample("abcd", rng.randint(epoch == 0, 2)) for _ in range(2)]
        return [{key: [float(rng.randint(1, 9))] * rng.randint(1, 3) for key in k} for k in keys]

    def train(rank):
        # Rank 0's bar reduces the keys earlier than its peers do.
        return trained(pl, lambda epoch: batches(rank, epoch), 6, enable_progress_bar=True)

    for by_epoch in on_ranks(train, ranks):
        expected = {}
        for epoch, metrics in enumerate(by_epoch):
            expected |= by_hand([[batches(rank, epoch) for rank in range(ranks)]])
            assert metrics == pytest.approx(expected)


def test_a_rank_without_any_training_key_joins_where_the_epoch_is_saved():
    def rank(index):
        return trained(pl, lambda _: [{"x": [3.0]} if index else {}], enable_checkpointing=True)

    assert on_ranks(rank) == [[{"x": 3}] * 2] * 2


def test_equal_training_keys_are_bit_identical_at_the_cost_of_one_collective_an_epoch():
    def rank(index):
        rng = random.Random(index)
        with Waits() as waits:
            metrics = trained(pl, lambda _: [{key: [rng.random()] for key in "ab"}] * 3)
        return metrics, waits.collectives

    with switched(off=IDS):
        unpatched = on_ranks(rank)
    assert on_ranks(rank) == [(metrics, count + 2) for metrics, count in unpatched]


def test_training_epochs_without_a_synced_key_need_not_end_together():
    def rank(index):
        return trained(pl, lambda epoch: [{}] * (2 + (index + epoch) % 2))

    assert same_with_and_without(rank) == [[{}, {}]] * 2
