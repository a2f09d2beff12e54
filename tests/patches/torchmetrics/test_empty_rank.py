"""The ways in which a metric can be set up and used, with empty ranks, on real Gloo processes."""

import copy
import faulthandler
import pickle
import warnings
from importlib.metadata import version

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version
from torchmetrics import (
    CatMetric,
    ClasswiseWrapper,
    MaxMetric,
    MeanMetric,
    Metric,
    MetricCollection,
    MetricTracker,
    MinMaxMetric,
    MultioutputWrapper,
    SpearmanCorrCoef,
)
from torchmetrics.classification import (
    BinaryAccuracy,
    BinaryAUROC,
    BinaryAveragePrecision,
    MulticlassAUROC,
)
from torchmetrics.utilities.data import dim_zero_cat

from shimkit._rigs.ranks import results_of, run_ranks
from support.patches import assert_three_ways, check_verdicts, switched

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

ID = "torchmetrics-empty-rank"
RELEASE = Version(version("torchmetrics"))
PREDS, TARGET = torch.tensor([0.9, 0.6, 0.4, 0.2, 0.7]), torch.tensor([1, 0, 1, 0, 1])
CLASS_PREDS = torch.rand(6, 3, generator=torch.Generator().manual_seed(0)).softmax(1)
CLASS_TARGET = torch.arange(6) % 3


class Collects(Metric):
    """A user's metric with one list state."""

    full_state_update = False

    def __init__(self, reduction, **options):
        super().__init__(**options)
        self.add_state("rows", [], dist_reduce_fx=reduction)

    def update(self, rows):
        if rows.numel():
            self.rows.append(rows)

    def compute(self):
        return dim_zero_cat(self.rows)


def on_ranks(function, world_size=2):
    def quietly(rank):
        warnings.simplefilter("ignore")
        return function(rank)

    return results_of(run_ranks(quietly, world_size))


def computed(metric, *batches):
    for batch in batches:
        metric.update(*batch)
    return metric.compute()


def assert_all_equal(results, wanted):
    for got in results:
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def test_the_fault_shows_without_the_patch_and_is_gone_with_it():
    assert_three_ways(ID, affected=True)


def test_shimkit_check_says_fixed():
    assert check_verdicts(ID) == {ID: "fixed"}


def test_without_the_patch_auroc_aborts_or_abandons_its_peer():
    def rank(index):
        faulthandler.disable()  # The abort is expected.
        return computed(BinaryAUROC(), *[(PREDS, TARGET)] * (index == 0))

    with switched(off=[ID]):
        kinds = {outcome.kind for outcome in run_ranks(rank)}
    # From 1.4.0 the empty rank sends floats where its peer sends integers.
    assert ("died" if Version("1.4.0") <= RELEASE else "raised") in kinds


@pytest.mark.parametrize("reduction", ["cat", None, torch.cat], ids=["cat", "none", "callable"])
def test_list_states_keep_their_dtype_and_trailing_shape(reduction):
    dtypes = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64]
    inputs = [
        torch.arange(24).view(shape).to(dtype) for dtype in dtypes for shape in [(24,), (4, 3, 2)]
    ]

    def rank(index):
        return [
            computed(Collects(reduction), *[[], [(rows[:1],)], [(rows[1:3],), (rows[3:],)]][index])
            for rows in inputs
        ]

    assert_all_equal(on_ranks(rank, 3), inputs)


def test_scalars_in_a_list_state():
    def rank(index):
        batches = [(torch.tensor(7),), (torch.tensor(8),)] * index
        return [computed(Collects(reduction), *batches) for reduction in ("cat", None)]

    assert_all_equal(on_ranks(rank), [torch.tensor([7, 8])] * 2)


def test_a_rank_whose_updates_stored_nothing_gets_its_peers_rows():
    rows = torch.arange(6).view(3, 2)
    results = on_ranks(lambda index: computed(Collects("cat"), (rows[: 3 * index],)))
    assert_all_equal(results, rows)


def test_one_tensor_in_two_states_of_different_lengths():
    class Twice(Collects):
        def __init__(self):
            super().__init__(None)
            self.add_state("positive", [], dist_reduce_fx=None)
            self.add_state("unused", [], dist_reduce_fx=None)

        def update(self, rows):
            self.rows.append(rows)
            self.positive += [rows] * int(rows > 0)

        def compute(self):
            return [row.item() for row in self.rows], [row.item() for row in self.positive]

    results = on_ranks(lambda index: computed(Twice(), (torch.tensor([2 * index - 1]),)))
    assert results == [([-1, 1], [1])] * 2


def test_an_empty_rank_does_not_dilute_a_state_that_is_averaged():
    class Last(Metric):
        full_state_update = True

        def __init__(self):
            super().__init__()
            self.add_state("value", torch.tensor(0.0), dist_reduce_fx="mean")

        def update(self, value):
            self.value = torch.tensor(value)

        def compute(self):
            return self.value.item()

    # The real zero counts.
    assert on_ranks(lambda index: computed(Last(), *[[(0.0,)], [], [(6.0,)]][index]), 3) == [3] * 3


@pytest.mark.parametrize("values", [[-3.0, -1.0], [-3.0, float("nan")]], ids=["finite", "nan"])
def test_aggregators_stay_right_and_a_real_nan_shows(values):
    def results(*batches):
        metrics = [MeanMetric(), MaxMetric(), CatMetric(), Collects("cat"), Collects(None)]
        return [computed(metric, *batches) for metric in metrics]

    batch = (torch.tensor(values),)
    wanted = results(batch)
    assert wanted[-1].isnan().any() == batch[0].isnan().any()
    assert_all_equal(on_ranks(lambda index: results(*[batch] * index)), wanted)


def tracked():
    tracker = MetricTracker(BinaryAUROC(), maximize=True)
    tracker.increment()
    return tracker


COMPOSITES = {
    # The first two share their states, but only on a rank that has been updated.
    "collection": (
        lambda: MetricCollection([BinaryAUROC(), BinaryAveragePrecision(), BinaryAccuracy()]),
        (PREDS, TARGET),
    ),
    "arithmetic": (lambda: BinaryAUROC() + BinaryAveragePrecision(), (PREDS, TARGET)),
    "classwise": (
        lambda: ClasswiseWrapper(MulticlassAUROC(3, average=None)),
        (CLASS_PREDS, CLASS_TARGET),
    ),
    "min-max": (lambda: MinMaxMetric(BinaryAUROC()), (PREDS, TARGET)),
    "multioutput": (
        lambda: MultioutputWrapper(SpearmanCorrCoef(), 3),
        (CLASS_PREDS, CLASS_PREDS.flip(0)),
    ),
    "tracker": (tracked, (PREDS, TARGET)),
    "compute-on-cpu": (lambda: BinaryAUROC(compute_on_cpu=True), (PREDS, TARGET)),
    "pickled": (lambda: pickle.loads(pickle.dumps(BinaryAUROC())), (PREDS, TARGET)),
    "copied": (lambda: copy.deepcopy(BinaryAUROC()), (PREDS, TARGET)),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_collections_wrappers_and_copies(name):
    make, batch = COMPOSITES[name]
    results = on_ranks(lambda index: computed(make(), *[batch] * 2 * index))
    assert_all_equal(results, computed(make(), batch, batch))


def test_a_process_group_involves_only_its_ranks():
    def rank(index):
        group = dist.new_group([1, 2])
        batches = [(PREDS, TARGET)] * (index == 2)
        result = computed(BinaryAUROC(process_group=group), *batches) if index else None
        dist.barrier()
        return result

    assert_all_equal(on_ranks(rank, 3)[1:], computed(BinaryAUROC(), (PREDS, TARGET)))


def test_a_custom_gather_is_the_only_channel_and_need_not_handle_ragged_tensors():
    def rank(index):
        its_own_group = dist.new_group([0, 1])

        def gather(tensor, group=None):
            gathered = [torch.empty_like(tensor) for _ in range(2)]
            dist.all_gather(gathered, tensor, its_own_group)
            return gathered

        batches = [(CLASS_PREDS, CLASS_TARGET)] * index
        result = computed(MulticlassAUROC(3, dist_sync_fn=gather), *batches) if index < 2 else None
        dist.barrier()
        return result

    wanted = computed(MulticlassAUROC(3), (CLASS_PREDS, CLASS_TARGET))
    assert_all_equal(on_ranks(rank, 3)[:2], wanted)


def test_update_and_forward_send_nothing_and_a_healthy_compute_adds_one_small_gather():
    def rank(index):
        sent = []

        def gather(tensor, group=None):
            sent.append(tensor.numel())
            return [tensor, tensor]

        metric = BinaryAUROC(dist_sync_fn=gather)
        metric.update(PREDS, TARGET)
        metric(PREDS, TARGET)
        before_compute = list(sent)
        metric.compute()
        return before_compute, sent

    with switched(off=[ID]):
        assert on_ranks(rank) == [([], [10, 10])] * 2
    assert on_ranks(rank) == [([], [2, 10, 10])] * 2


@pytest.mark.parametrize("reduction", ["cat", None])
def test_a_synced_step_that_is_empty_on_one_rank_changes_no_value_and_no_gradient(reduction):
    def step(rows):
        weight = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
        metric = Collects(reduction, dist_sync_on_step=True)
        value = metric(rows * weight)
        if value.requires_grad:
            value.square().sum().backward()
        return value.detach(), weight.grad, metric.compute()

    rows = torch.arange(6.0, dtype=torch.float64).view(3, 2)
    with switched(off=[ID]):
        ((value, gradient, total),) = on_ranks(lambda _: step(rows), 1)
    empty, full = on_ranks(lambda index: step(rows[: 3 * index]))
    assert_all_equal([value, total], 2 * rows)
    assert_all_equal([full], (value, gradient, total))
    assert_all_equal([empty], (value, None, total))


@pytest.mark.parametrize("reduction", ["cat", None])
def test_no_placeholder_outlives_a_sync_and_later_updates_count(reduction):
    def rank(index):
        metric = Collects(reduction)
        first = computed(metric, *[(torch.tensor([1]),)] * index)
        metric.sync()
        while_synced = dim_zero_cat(metric.rows)
        metric.unsync()
        own = [rows.tolist() for rows in metric.rows]
        second = computed(metric, (torch.tensor([2 + index]),))
        metric.reset()
        third = computed(metric, *[(torch.tensor([4]),)] * (1 - index))
        return own, [
            sorted(each.view(-1).tolist()) for each in (first, while_synced, second, third)
        ]

    results = [[1], [1], [1, 2, 3], [4]]
    assert on_ranks(rank) == [([], results), ([[1]], results)]


def test_a_result_stays_cached_so_that_one_rank_can_ask_again():
    def rank(index):
        metric = Collects("cat")
        computed(metric, *[(TARGET,)] * index)
        return metric.compute() if index == 0 else None

    assert_all_equal(on_ranks(rank)[:1], TARGET)


def test_loaded_states_count_as_data():
    def rank(index):
        metric = MeanMetric()
        metric.persistent(True)
        if index:
            metric.load_state_dict(saved)
        return metric.compute().item()

    source = MeanMetric()
    source.persistent(True)
    source.update(5.0)
    saved = source.state_dict()
    assert on_ranks(rank) == [5.0, 5.0]


def test_with_all_ranks_empty_compute_raises_as_in_one_process_and_the_metric_stays_usable():
    def story(index):
        metric = Collects(None)
        with pytest.raises(ValueError, match="No samples to concatenate"):
            metric.compute()
        metric.sync()
        if dist.is_initialized():
            metric.unsync()
        return computed(metric, *[(TARGET,)] * index)

    assert_all_equal(on_ranks(story), story(1))


def test_detection_masks_of_all_ranks_are_gathered_in_upstreams_order():
    # The metric itself needs torchvision, which has no build for the CPU torch of these tests.
    from torchmetrics.detection.mean_ap import MeanAveragePrecision

    if not hasattr(MeanAveragePrecision, "_gather_tuple_list"):
        assert Version("1.0.0") > RELEASE
        return

    def gathered(*masks):
        gather = MeanAveragePrecision._gather_tuple_list
        return on_ranks(lambda index: gather(masks[index]), len(masks))

    first, second = [("a",), ()], [("b",), ("c", "d")]
    with switched(off=[ID]):
        (wanted, _) = gathered(first, second)
        assert gathered([], second) == [[], []]
    assert gathered(first, second) == [wanted] * 2
    assert gathered([], first, [], second) == [wanted] * 4
