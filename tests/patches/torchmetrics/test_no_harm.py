"""Programs that work without the patch give the same with it, on real Gloo processes."""

import sys
import warnings
from importlib.metadata import version

import pytest
import torch
import torch.distributed as dist
from packaging.version import Version
from torchmetrics import CatMetric, MeanMetric, Metric
from torchmetrics.utilities.data import dim_zero_cat
from torchmetrics.utilities.distributed import gather_all_tensors

from shimkit import ShimkitWarning
from shimkit._rigs.ranks import results_of, run_ranks
from shimkit.patches.torchmetrics._peers import Peers
from support.patches import switched


class Keeps(Metric):
    """A user's metric that does not say what its list holds."""

    full_state_update = False

    def __init__(self):
        super().__init__()
        self.add_state("items", [], dist_reduce_fx=None)

    def update(self, *items):
        self.items.extend(items)

    def compute(self):
        return list(self.items)


def on_two_ranks(function):
    def quietly(rank):
        warnings.simplefilter("ignore")
        result = function(rank)
        dist.barrier()  # A stray collective would pair with this one.
        return result

    return results_of(run_ranks(quietly, deadline=60))


def same_with_and_without(function):
    with switched(off=["all"]):
        unpatched = on_two_ranks(function)
    assert repr(on_two_ranks(function)) == repr(unpatched)
    return unpatched


def test_no_data_on_any_rank():
    assert len(same_with_and_without(lambda _: CatMetric().compute())[0]) == 0


@pytest.mark.parametrize("computing", [[0], [1], [0, 1]], ids=["full", "empty", "both"])
def test_a_list_of_strings_is_never_gathered(computing):
    def rank(index):
        metric = Keeps()
        if index == 0:
            metric.update("a", "b")
        return metric.compute() if index in computing else None

    wanted = [items if rank in computing else None for rank, items in enumerate([["a", "b"], []])]
    assert same_with_and_without(rank) == wanted


def test_an_empty_rank_that_cannot_tell_says_how_to_declare_tensors():
    def rank(_):
        with pytest.warns(ShimkitWarning, match=r"`items: list\[Tensor\]`"):
            return Keeps().compute()

    assert on_two_ranks(rank) == [[], []]


@pytest.mark.parametrize("join", ["dim_zero_cat", "cat", "stack"])
def test_a_list_that_compute_concatenates_needs_no_annotation(join):
    class Concatenates(Keeps):
        def compute(self):
            return dim_zero_cat(self.items)

    class Cats(Keeps):
        def compute(self):
            return torch.cat(self.items, dim=0) if self.items else None

    class Stacks(Keeps):
        def compute(self):
            return torch.stack(self.items)[0]

    class Derived({"dim_zero_cat": Concatenates, "cat": Cats, "stack": Stacks}[join]):
        pass

    def rank(index):
        metric = Derived()
        if index == 0:
            metric.update(torch.tensor([1, 2]))
        return metric.compute().tolist()

    assert on_two_ranks(rank) == [[1, 2]] * 2


@pytest.mark.parametrize("computing", [0, 1], ids=["full", "empty"])
def test_a_list_of_numbers_that_compute_converts_is_never_gathered(computing):
    class Converts(Keeps):
        def compute(self):
            # Not torch.stack(self.items), as they are numbers.
            return torch.stack([torch.tensor(each) for each in [0, *self.items]]).sum().item()

    def rank(index):
        metric = Converts()
        if index == 0:
            metric.update(1, 2)
        return metric.compute() if index == computing else None

    assert same_with_and_without(rank)[computing] == [3, 0][computing]


def test_a_list_that_compute_concatenates_only_after_a_check_may_hold_strings():
    class Either(Keeps):
        def compute(self):
            return torch.cat(self.items) if torch.is_tensor(self.items[0]) else self.items

    def rank(index):
        metric = Either()
        metric.update("a")
        return None if index else metric.compute()

    assert same_with_and_without(rank) == [["a"], None]


def test_a_rank_that_holds_only_strings_beside_an_empty_cat_state():
    class Mistakes(Keeps):
        def __init__(self):
            super().__init__()
            self.add_state("scores", [], dist_reduce_fx="cat")

        def update(self, name, *scores):
            self.items.append(name)
            self.scores.extend(scores)

        def compute(self):
            return self.items, self.scores.tolist()

    def rank(index):
        metric = Mistakes()
        metric.update("ab"[index], *[torch.tensor([0.5])] * index)
        return metric.compute()

    wanted = [(["a"], [0.5]), (["b"], [0.5])]
    if Version(version("torchmetrics")) >= Version("1.4"):  # Before, torchmetrics itself hangs.
        with switched(off=["all"]):
            assert on_two_ranks(rank) == wanted
    assert on_two_ranks(rank) == wanted


def test_an_unreduced_tensor_of_your_own_is_always_stacked():
    class Counts(Metric):
        full_state_update = False

        def __init__(self):
            super().__init__()
            self.add_state("counts", torch.zeros(3), dist_reduce_fx=None)

        def update(self, counts):
            self.counts += counts

        def compute(self):
            return self.counts.sum(0).tolist()  # Over the ranks.

    def rank(index):
        metric = Counts()
        if index == 0:
            metric.update(torch.tensor([1, 2, 3]))
        return metric.compute()

    assert same_with_and_without(rank) == [[1, 2, 3]] * 2


def test_undeclared_lists_of_tensors_may_still_differ_in_length():
    def rank(index):
        metric = Keeps()
        metric.update(*torch.arange(3).split([1, 2])[index])
        return sorted(map(int, metric.compute()))

    assert on_two_ranks(rank) == [[0, 1, 2]] * 2


def test_tensors_inside_tuples_are_gathered_as_before():
    def rank(index):
        metric = Keeps()
        metric.update(("name", torch.tensor(index)))
        return metric.compute()

    assert same_with_and_without(rank)[0] == [("name", [0, 1])]


@pytest.mark.parametrize("divisor", [None, 2], ids=["sum", "mean"])
@pytest.mark.parametrize("copies", [1, 2])
def test_a_sync_function_that_reduces(divisor, copies):
    def all_reduce(tensor, group=None):
        dist.all_reduce(tensor)
        return [tensor.div_(divisor) if divisor else tensor] * copies

    def rank(index):
        metric = MeanMetric(dist_sync_fn=all_reduce)
        if index == 0:
            metric.update(torch.tensor([1.0, 5.0]))
        return metric.compute().item()

    assert same_with_and_without(rank) == [3.0, 3.0]


def test_states_that_were_set_directly_are_synced():
    def rank(index):
        metric = Keeps()
        metric._reductions, metric.total = {"total": torch.sum}, torch.tensor(index + 1)
        metric._sync_dist()
        return int(metric.total)

    assert same_with_and_without(rank) == [3, 3]


@pytest.mark.parametrize(
    ("backend", "wanted"), [("cpu:gloo,cuda:gloo", "cpu"), ("meta:gloo", "meta")]
)
def test_full_and_empty_ranks_of_an_unmoved_metric_talk_on_one_device_type(backend, wanted):
    # The meta device stands in for a GPU.
    def rank(index):
        metric = Keeps()
        metric.update(*[torch.ones(1, device="meta")] * index)
        return Peers(metric, gather_all_tensors, dist.new_group(backend=backend)).device.type

    assert on_two_ranks(rank) == [wanted] * 2


@pytest.mark.parametrize("kind", [MeanMetric, CatMetric])
def test_a_cpu_metrics_own_sync_function_gets_cpu_tensors_in_a_job_on_devices(kind):
    def rank(index):
        on_devices, devices = dist.new_group(backend="meta:gloo"), set()  # Stands in for NCCL.

        def gather(tensor, group=None):
            devices.add(tensor.device.type)
            dist.all_gather_object(gathered := [None, None], tensor)
            return gathered

        metric = kind(dist_sync_fn=gather, process_group=on_devices)
        metric.update(torch.tensor([1.0 + index]))
        return metric.compute().mean().item(), devices

    assert same_with_and_without(rank) == [(1.5, {"cpu"})] * 2


@pytest.mark.skipif(sys.version_info < (3, 14), reason="such a class cannot be defined before")
def test_an_annotation_that_only_a_type_checker_can_resolve():
    class Annotated(Keeps):
        items: list[Tensor]  # noqa: F821

    def rank(index):
        metric = Annotated()
        if index == 0:
            metric.update(torch.tensor(1))
        return list(map(int, metric.compute()))

    assert on_two_ranks(rank) == [[1]] * 2
