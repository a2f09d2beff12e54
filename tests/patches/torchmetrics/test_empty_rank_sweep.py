"""Every classification, regression and retrieval metric of the installed release, on Gloo ranks."""

import contextlib
import inspect
import itertools
import warnings
from typing import NamedTuple

import pytest
import torch
import torchmetrics
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torchmetrics import classification, regression, retrieval

from shimkit._rigs.ranks import results_of, run_ranks
from support.patches import switched

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

ROWS, WIDTH = 6, 3
REQUIRED = {
    "beta": 2.0,
    "min_precision": 0.5,
    "min_recall": 0.5,
    "min_sensitivity": 0.5,
    "min_specificity": 0.5,
    "num_classes": WIDTH,
    "num_groups": 2,
    "num_labels": WIDTH,
    "p": 2,
    "threshold": 0.5,
}
# Options that change which states a metric has, or their shapes.
VARIANTS = {
    "keep_sequence_dim": 0,
    "multidim_average": "samplewise",
    "multioutput": "raw_values",
    "normalization": "std",
    "num_outputs": WIDTH,
    "reduction": "none",
    "thresholds": 5,
}


class Case(NamedTuple):
    metric: type
    options: dict

    def __repr__(self):
        return f"{self.metric.__name__}({self.options})"

    def batch(self, seed):
        generator = torch.Generator().manual_seed(seed)
        name, family = self.metric.__name__, self.metric.__module__.split(".")[1]
        more = (2,) if "multidim_average" in self.options else ()

        def scores(*shape):
            return torch.rand(ROWS, *shape, generator=generator)

        def labels(count, *shape):
            return (torch.randperm(scores(*shape).numel(), generator=generator) % count).view(
                ROWS, *shape
            )

        if family == "retrieval":
            return scores(), labels(2), labels(2) + seed
        if name.startswith("Multiclass"):
            return scores(WIDTH, *more).softmax(1), labels(WIDTH, *more)
        if name.startswith("Multilabel"):
            return scores(WIDTH, *more), labels(2, WIDTH, *more)
        if "num_groups" in self.options:
            return scores(), labels(2), labels(2)
        if family == "classification":
            return scores(*more), labels(2, *more)
        if name == "ContinuousRankedProbabilityScore":
            return scores(WIDTH), scores()
        is_wide = self.options.keys() & {"num_outputs", "multioutput", "keep_sequence_dim"}
        shape = (WIDTH,) if is_wide or name.endswith(("Divergence", "Similarity")) else ()
        return scores(*shape).double() + 0.1, scores(*shape).double() + 0.1

    def compute(self, seeds, group=None):
        """Return the result on these batches, or the error as text."""
        metric = self.metric(**self.options)
        metric.process_group = group  # Not every constructor passes it on.
        for seed in seeds:
            metric.update(*self.batch(seed))
        try:
            return metric.compute()
        except (ValueError, RuntimeError, IndexError, TypeError, ZeroDivisionError) as error:
            return repr(error)


def discover():
    found = {
        each
        for package in (classification, regression, retrieval)
        for each in vars(package).values()
        if inspect.isclass(each) and issubclass(each, torchmetrics.Metric)
    }
    for metric in sorted(found, key=lambda each: each.__name__):
        # A class with __new__ only picks its Binary, Multiclass or Multilabel namesake.
        if inspect.isabstract(metric) or "__new__" in vars(metric):
            continue
        parameters = inspect.signature(metric.__init__).parameters
        required = {
            name: REQUIRED[name]
            for name, parameter in parameters.items()
            if name in REQUIRED and parameter.default is parameter.empty
        }
        if metric.__name__.startswith("Multiclass"):
            required["num_classes"] = WIDTH
        yield Case(metric, required)
        # Samplewise exact match takes the mean of an integer state: no run of it can ever sync.
        if not metric.__name__.endswith("ExactMatch"):
            for name in sorted(parameters.keys() & VARIANTS):
                options = required | {name: VARIANTS[name]}
                if name == "multioutput" and "num_outputs" in parameters:
                    options["num_outputs"] = WIDTH
                yield Case(metric, options)


CASES = list(discover())


def one_case_for_each_layout():
    """Most metrics share their states with others, and differ only after the sync."""

    def layout(case):
        metric = case.metric(**case.options)
        metric.update(*case.batch(0))
        states = {name: getattr(metric, name) for name in metric._defaults}
        return tuple(
            (name, metric._reductions[name], type(state), each.dtype, each.shape)
            for name, state in states.items()
            for each in (state if isinstance(state, list) else [state])
        )

    return list({layout(case): case for case in CASES}.values())


def differs(got, wanted, tolerance=1e-5):
    if isinstance(got, str) or isinstance(wanted, str):
        return not (isinstance(got, str) and isinstance(wanted, str) and got == wanted)
    with contextlib.suppress(AssertionError, TypeError):
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
        return False
    return True


def sweep(seeds_by_rank, cases=CASES):
    """Return, for each rank, the result of each case."""

    def rank(index):
        warnings.simplefilter("ignore")
        return [case.compute(seeds_by_rank[index]) for case in cases]

    return results_of(run_ranks(rank, len(seeds_by_rank)))


def test_the_sweep_finds_the_metrics_and_feeds_each_one_validly():
    families = {case.metric.__module__.split(".")[1] for case in CASES}
    assert families == {"classification", "regression", "retrieval"}
    assert len({case.metric for case in CASES}) >= 70
    results = {repr(case): case.compute([0, 1]) for case in CASES}
    assert {name: error for name, error in results.items() if isinstance(error, str)} == {}


@pytest.mark.parametrize(
    "empty",
    [ranks for count in (1, 2) for ranks in itertools.combinations(range(3), count)],
    ids=lambda ranks: "empty-" + "-".join(map(str, ranks)),
)
def test_every_rank_computes_what_one_process_does(empty):
    seeds = [[] if rank in empty else each for rank, each in enumerate([[0, 1], [2, 3, 4], [5, 6]])]
    # Every metric meets one and two empty ranks; every layout meets every subset.
    cases = CASES if empty in [(0,), (1, 2)] else one_case_for_each_layout()
    wanted = [case.compute(itertools.chain(*seeds)) for case in cases]
    wrong = {
        repr(case): (got, one_process)
        for results in sweep(seeds, cases)
        for case, got, one_process in zip(cases, results, wanted, strict=True)
        if differs(got, one_process)
    }
    assert wrong == {}


@pytest.mark.parametrize("seeds", [[[0, 1], [2, 3]], [[], []]], ids=["all-full", "all-empty"])
def test_where_the_ranks_are_alike_every_result_is_bit_identical(seeds):
    with switched(off=["torchmetrics-empty-rank"]):
        unpatched = sweep(seeds)
    assert not seeds[0] or [each for each in unpatched[0] if isinstance(each, str)] == []
    for ours, theirs in zip(sweep(seeds), unpatched, strict=True):
        pairs = zip(CASES, ours, theirs, strict=True)
        assert [case for case, got, wanted in pairs if differs(got, wanted, tolerance=0)] == []


@settings(max_examples=15, phases=[Phase.generate])  # Shrinking would fork for minutes.
@given(
    cases=st.lists(st.sampled_from(CASES), min_size=5, max_size=5),
    real=st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=3), min_size=1, max_size=3),
    places=st.lists(st.integers(0, 4), min_size=1, max_size=2),
)
def test_inserting_empty_ranks_anywhere_changes_no_bit(cases, real, places):
    seeds = list(real)
    for place in places:
        seeds.insert(place, [])

    def rank(index):
        warnings.simplefilter("ignore")
        group = torch.distributed.new_group([rank for rank, each in enumerate(seeds) if each])
        among_all = [case.compute(seeds[index]) for case in cases]
        among_real = [case.compute(seeds[index], group) for case in cases if seeds[index]]
        torch.distributed.barrier()
        return among_all, among_real

    among_all, among_real = zip(*results_of(run_ranks(rank, len(seeds))), strict=True)
    is_one_process = len(real) == 1
    wanted = [case.compute(*real) for case in cases] if is_one_process else max(among_real, key=len)
    for results in among_all:
        pairs = zip(cases, results, wanted, strict=True)
        assert [case for case, got, without in pairs if differs(got, without, tolerance=0)] == []
