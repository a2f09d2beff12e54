"""Rows that `DistributedSampler` repeats move no metric, on real Gloo ranks."""

import copy
import functools
import pickle

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
import torch._dynamo  # Or each forked rank would import it for its optimiser.
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler
from torchmetrics import classification, regression, wrappers

from shimkit._rigs.lightning_logging import quiet_trainer, training_module
from support.absent_losses import Waits
from support.docs import assert_examples_run
from support.padding import on_ranks, same_with_and_without, sizes
from support.patches import assert_three_ways, switched

IDS = ["lightning-padded-logs", "lightning-padded-metrics"]
pl = lightning.pytorch


class Count(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("rows", torch.tensor(0), "sum")

    def update(self, rows):
        self.rows += len(rows)

    def compute(self):
        return self.rows


class Steps(pl.LightningModule):
    """Calls `step(self, batch)`, and keeps what it returns."""

    def __init__(self, step, **metrics):
        super().__init__()
        self.step, self.outputs = step, []
        for name, metric in metrics.items():
            setattr(self, name, metric)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.outputs.append(self.step(self, batch))


def run(module, loaders, pl=pl, method="test", **options):
    trainer = quiet_trainer(pl, **{"use_distributed_sampler": True} | options)
    outputs = getattr(trainer, method)(module, loaders, verbose=False)
    return {key: value for each in outputs for key, value in each.items()}


def numbers(rows, size, **options):
    return DataLoader(torch.arange(float(rows)), size, **options)


def mean_of(step, loader, **options):
    module = Steps(step, mean=torchmetrics.MeanMetric())
    run(module, loader, **options)
    return module.mean.compute().item()


def update(module, batch):
    module.mean.update(batch)


@pytest.mark.parametrize("patch_id", IDS)
def test_three_ways(patch_id):
    assert_three_ways(patch_id, affected=True)


def scores_of(ids):
    return (ids * 0.37).sin().abs(), (ids % 3 == 0).long()


def new_metrics():
    return {
        "accuracy": classification.BinaryAccuracy(),
        "auroc": classification.BinaryAUROC(),
        "error": regression.MeanSquaredError(),
        "ranged": wrappers.MinMaxMetric(classification.BinaryRecall()),
        "group": torchmetrics.MetricCollection(
            {"low": classification.BinaryPrecision(0.2), "f1": classification.BinaryF1Score()}
        ),
        "count": Count(),
    }


def feed(metrics, ids):
    scores, labels = scores_of(ids)
    metrics["accuracy"](scores, labels)
    metrics["auroc"](preds=scores, target=labels)
    for name in ("error", "ranged", "group"):
        metrics[name].update(scores, labels)
    metrics["count"](ids)


def computed(metrics):
    values = {name: metrics[name].compute() for name in ("accuracy", "auroc", "error", "count")}
    values |= {"raw": metrics["ranged"].compute()["raw"], **metrics["group"].compute()}
    return {name: float(value) for name, value in values.items()}


def evaluated(pl, rows, size):
    class Model(pl.LightningModule):
        def validation_step(self, ids):
            batches.append(ids.tolist())
            feed(self.metrics, ids)
            self.log("logged", ids.mean(), sync_dist=True)
            self.log("object", self.metrics["accuracy"])

        def on_validation_epoch_end(self):
            results.update(computed(self.metrics))

        test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    model, batches, results = Model(), [], {}
    model.metrics = torch.nn.ModuleDict(new_metrics())
    logged = run(model, numbers(rows, size), pl, "test" if rows % 2 else "validate")
    return results | {"object": logged["object"]}, logged["logged"], batches


@pytest.mark.parametrize(
    ("pl", "ranks"), [(lightning.pytorch, 1), (pytorch_lightning, 2), (lightning.pytorch, 3)]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_number_of_ranks_gives_the_metrics_of_one_process(pl, ranks):
    cases = sizes(ranks, 8)
    whole = [(rows, size) for rows, size in cases if rows % ranks == 0]
    with switched(off=["all"]):
        unpatched = on_ranks(lambda _: [evaluated(pl, *case) for case in whole], ranks)
    by_rank = on_ranks(lambda _: {case: evaluated(pl, *case) for case in cases}, ranks)
    for rank, results in enumerate(by_rank):
        assert [results[case] for case in whole] == unpatched[rank]
        for (rows, _), (metrics, logged, batches) in results.items():
            feed(alone := new_metrics(), torch.arange(float(rows)))
            expected = computed(alone)
            assert metrics == pytest.approx(expected | {"object": expected["accuracy"]})
            sampler = DistributedSampler(range(rows), ranks, rank, shuffle=False)
            assert [each for batch in batches for each in batch] == list(sampler)
            # A padded batch's mean cannot be taken apart, unless the batch is all padding.
            last = len(batches[-1])
            bound = -rows % ranks * (last - 1) / last * (rows - 1) / rows
            assert abs(logged - (rows - 1) / 2) <= bound + 1e-5


def test_a_logged_batch_weighs_as_much_as_its_real_rows():
    def step(module, batch):
        log = functools.partial(module.log, sync_dist=True)
        log("mean", batch.mean(), on_step=True, on_epoch=True)
        log("sum", batch.sum(), reduce_fx="sum")
        log("max", batch.max(), reduce_fx="max")

    def rank(_):
        return [run(Steps(step), DataLoader(torch.tensor([6.0, 1, 2]), size)) for size in (1, 2)]

    for alone, mixed in on_ranks(rank):
        assert alone == {"mean_epoch": 3, "sum": 9, "max": 6}
        assert mixed == pytest.approx({"mean_epoch": (2 * 4 + 3.5) / 3, "sum": 15, "max": 6})


def test_samplers_loaders_and_callbacks_whose_padding_is_certain():
    class Watching(pl.Callback):
        def __init__(self):
            self.mean = torchmetrics.MeanMetric()

        def on_test_batch_end(self, trainer, module, outputs, batch, *_):
            self.mean.update(batch)

    def rank(_):
        torch.manual_seed(0)
        watching = Watching()
        run(Steps(lambda *_: None), numbers(7, 2), callbacks=[watching])
        listed = Steps(
            lambda module, batch: module.means[0](batch), means=[torchmetrics.MeanMetric()]
        )
        run(listed, numbers(7, 2))
        shuffled = numbers(7, 3, sampler=DistributedSampler(range(7)))
        return [
            watching.mean.compute().item(),
            listed.means[0].compute().item(),
            mean_of(update, shuffled, use_distributed_sampler=False),
            mean_of(update, numbers(20, 3, sampler=SubsetRandomSampler(range(7)))),
            mean_of(update, numbers(7, 3, collate_fn=torch.stack, num_workers=1)),
            mean_of(update, [numbers(7, 2), numbers(7, 3)]),
            mean_of(lambda module, batch: module.mean.update(batch.item()), numbers(7, 1)),
        ]

    assert on_ranks(rank) == [[3] * 7] * 2


def test_texts_are_rows_too():
    def rank(_):
        pairs = [("a b", "a c"), ("a b", "a b"), ("d e", "d e")]
        module = Steps(
            lambda module, batch: module.errors.update(*batch),
            errors=torchmetrics.text.WordErrorRate(),
        )
        run(module, DataLoader(pairs, 2))
        return module.errors.compute().item()

    assert on_ranks(rank) == pytest.approx([1 / 6] * 2)


def test_validation_in_a_fit_counts_each_row_once_and_training_is_untouched():
    class Model(training_module(pl)):
        def __init__(self):
            super().__init__()
            self.count, self.trained, self.counts, self.syncs = Count(), Count(), [], []

        def training_step(self, batch, batch_idx):
            with Waits() as waits:
                self.trained(batch)
                self.log("trained", batch.mean(), sync_dist=True, on_epoch=True)
            self.syncs.append((waits.syncs, waits.collectives))
            return (self.weight * batch).mean()

        def validation_step(self, batch):
            self.count(batch)
            self.log("count", self.count)

        def on_validation_end(self):
            self.counts.append(int(self.trainer.callback_metrics["count"]))

    def rank(_):
        model, trainer = Model(), quiet_trainer(pl, max_epochs=2, use_distributed_sampler=True)
        trainer.fit(model, numbers(5, 2), numbers(5, 1))
        training = model.weight.item(), model.syncs, int(model.trained.compute())
        return model.counts, training, trainer.callback_metrics["trained_epoch"].item()

    with switched(off=["all"]):
        unpatched = on_ranks(rank)
    assert [counts for counts, *_ in unpatched] == [[4, 6, 6]] * 2
    assert on_ranks(rank) == [([4, 5, 5], *training) for _, *training in unpatched]


def test_a_rank_with_nothing_but_padding_joins_each_compute():
    def step(module, batch):
        columns = batch[:, None].repeat(1, 2)  # With two, the states change shape in an update.
        module.explained.update(columns / 2, columns)
        module.count.update(batch)
        is_updated = getattr(module.count, "update_called", True)  # From torchmetrics 1.0.
        return int(module.count.compute()) if is_updated else None

    def evaluate(rows):
        module = Steps(step, count=Count(), explained=regression.ExplainedVariance())
        run(module, numbers(rows, 1))
        return module.outputs, round(module.explained.compute().item(), 4)

    assert on_ranks(lambda _: [evaluate(2), evaluate(4)], 3) == [[([2], 0.75), ([3, 4], 0.75)]] * 3


def test_calling_a_metric_returns_what_it_did_and_leaves_nothing_behind():
    def step(module, batch):
        values = module.exact(*(each[:, None].repeat(1, 2) for each in scores_of(batch)))
        return module.all_gather(values).tolist()

    def rank(_):
        module = Steps(step, exact=classification.BinaryAccuracy(multidim_average="samplewise"))
        run(module, numbers(7, 2))
        return module.outputs, sorted(vars(copy.deepcopy(module.exact)))

    assert len(same_with_and_without(rank)[0][0]) == 2


def test_programs_that_gather_their_outputs_or_drop_the_padding_themselves():
    def is_real(module, batch):
        places = len(module.outputs) * 2 + torch.arange(len(batch))
        return places * 2 + module.global_rank < module.rows

    def slices(module, batch):
        if len(real := batch[is_real(module, batch)]):
            module.mean.update(real)
            module.log("logged", real.mean(), sync_dist=True, batch_size=len(real))

    def masks(module, batch):
        module.mean.update(batch, is_real(module, batch).float())

    def gathers(module, batch):
        real = module.all_gather(batch).T.flatten()[: module.rows - 4 * len(module.outputs)]
        module.mean.update(real)
        module.log("logged", real.mean(), sync_dist=True, batch_size=len(real))

    def averages(module, batch):
        real = module.all_gather(batch).T.flatten()[: module.rows - 4 * len(module.outputs)]
        module.mean.update(real.mean(), len(real))
        module.log("logged", real.sum() / 2, sync_dist=True, reduce_fx="sum")

    def collects(module, batch):
        module.cat.update(batch)

    def rank(_):
        means = []
        for rows in (5, 7):
            for step in (slices, masks, gathers, averages, collects):
                module = Steps(step, mean=torchmetrics.MeanMetric(), cat=torchmetrics.CatMetric())
                module.rows = rows
                logged = run(module, numbers(rows, 2)).get("logged")
                if step is collects:
                    module.mean.update(module.cat.compute().view(2, -1).T.flatten()[:rows])
                means.append((module.mean.compute().item(), None if step is slices else logged))
        return means

    means = same_with_and_without(rank)[0]
    assert [mean for mean, _ in means] == [2] * 5 + [3] * 5


def real_rows(module, batch):
    """Drop the padding by hand, on two ranks, from batches of numbers that are in order."""
    places = len(module.outputs) * module.size + torch.arange(len(batch))
    return batch[places * 2 + module.global_rank < module.rows]


def reports_at_the_end(module, batch):
    module.total += real_rows(module, batch).sum()
    if module.trainer.num_test_batches[0] == len(module.outputs) + 1:
        module.log("sum", module.total, sync_dist=True, reduce_fx="sum")
        module.log("mean", module.total * 2 / module.rows, sync_dist=True)
        module.sum.update(module.total)


def reduces_by_itself(module, batch):
    half = module.trainer.strategy.reduce(real_rows(module, batch).sum(), reduce_op="sum") / 2
    module.log("sum", half, sync_dist=True, reduce_fx="sum")
    module.sum.update(half)


@pytest.mark.parametrize("step", [reports_at_the_end, reduces_by_itself])
def test_a_scalar_that_is_not_of_the_batch_alone_is_kept(step):
    def evaluate(rows):
        module = Steps(step, sum=torchmetrics.SumMetric(), rows=rows, size=2, total=0)
        logged = run(module, numbers(rows, 2))
        return logged["sum"], module.sum.compute().item(), logged.get("mean")

    results = same_with_and_without(lambda _: [evaluate(5), evaluate(7)])[0]
    assert [each[:2] for each in results] == [(10, 10), (21, 21)]


def test_results_with_one_entry_a_row_keep_the_padding_for_the_program_to_drop():
    def step(module, batch):
        columns = [each[:, None].repeat(1, 2) for each in scores_of(batch)]
        module.accuracy.update(*columns)
        module.cosine(columns[0] + 1, columns[1] + 1.0)

    def rank(_):
        accuracy = classification.BinaryAccuracy(multidim_average="samplewise")
        module = Steps(step, accuracy=accuracy, cosine=regression.CosineSimilarity("none"))
        run(module, numbers(7, 2))
        return [each.compute().view(2, -1).T.flatten()[:7] for each in (accuracy, module.cosine)]

    same_with_and_without(rank)


class Gathers(Count):
    def update(self, rows):
        torch.distributed.all_gather(gathered := [rows.clone(), rows.clone()], rows)
        self.rows += len(torch.cat(gathered).unique())


class TakesNotes(Count):
    def __init__(self):
        super().__init__()
        self.seen = []

    def update(self, rows):
        self.rows += len(set(rows.tolist()) - set(self.seen))
        self.seen += rows.tolist()


class TakesPairs(Count):
    def update(self, rows):
        self.rows += 1
        self.rows += len(rows.view(-1, 2))


@pytest.mark.parametrize("kind", [Gathers, TakesNotes, TakesPairs])
def test_a_metric_of_ones_own_that_needs_the_whole_batch_gets_it(kind):
    def step(module, batch):
        module.updated.update(batch)
        module.called(batch)

    def rank(_):
        module = Steps(step, updated=kind(), called=kind())
        run(module, numbers(7, 2))
        metrics = module.updated, module.called
        return [(each.compute(), getattr(each, "seen", None)) for each in metrics]

    same_with_and_without(rank)


def test_a_metric_can_be_copied_in_a_step_and_updated_after_an_evaluation():
    @torch.inference_mode()  # As under NCCL. Lightning turns it off for Gloo.
    def step(module, batch):
        module.count.update(batch)
        twins = module.count.clone(), pickle.loads(pickle.dumps(module.count))
        for twin in twins:
            twin(batch)
        return [int(each.rows - module.count.rows) for each in twins]

    def rank(_):
        module = Steps(step, count=Count())
        run(module, numbers(7, 2))
        module.count.update(range(10))
        return module.outputs, int(module.count.compute())

    assert on_ranks(rank) == [([[2, 2]] * 2, 27)] * 2


def test_without_certainty_nothing_changes():
    class Own(DistributedSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    class Keeps(torchmetrics.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("rows", [], "cat")

        def update(self, rows):
            self.rows.append(rows)

        def compute(self):
            return self.rows.view(2, -1).sum()

    def unsynced(module, batch):
        module.log("own", batch.mean())
        module.own.update(batch)
        module.keeps.update(batch)

    def rank(_):
        module = Steps(unsynced, own=torchmetrics.MeanMetric(sync_on_compute=False), keeps=Keeps())
        by_size = numbers(7, 2, collate_fn=lambda rows: torch.stack(sorted(rows)))
        return [
            run(module, numbers(7, 2)),
            module.own.compute(),
            module.keeps.compute(),
            mean_of(update, numbers(7, 2, sampler=Own(range(7), shuffle=False))),
            mean_of(update, numbers(7, 2, sampler=DistributedSampler(range(7), drop_last=True))),
            mean_of(update, numbers(7, 3, drop_last=True)),
            mean_of(update, numbers(7, 2), limit_test_batches=1),
            mean_of(update, numbers(7, 2), use_distributed_sampler=False),
            mean_of(update, by_size),
            # Two values for each batch, which the last one's two rows match by chance.
            mean_of(lambda module, batch: module.mean.update(batch[:2]), numbers(9, 3)),
        ]

    same_with_and_without(rank)


def test_a_compiled_step():
    def rank(_):
        module = Steps(update, mean=torchmetrics.MeanMetric())
        run(torch.compile(module, backend="eager"), numbers(7, 2))
        return module.mean.compute().item()

    assert on_ranks(rank) == [3, 3]


def test_the_example_in_the_manual():
    assert_examples_run("docs/metrics.md")
