"""Programs that work without the patch give the same with it, on real Gloo processes."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torchmetrics import CatMetric, MeanMetric, Metric

from shimkit import ShimkitWarning
from shimkit._rigs.ranks import results_of, run_ranks
from shimkit.patches.torchmetrics._peers import Peers
from support.docs import assert_examples_run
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
        return Peers(metric, None, dist.new_group(backend=backend)).device.type

    assert on_two_ranks(rank) == [wanted] * 2


def test_the_example_in_the_manual():
    assert_examples_run("docs/torchmetrics.md")
