"""Wrappers that declare no order may nest either way."""

import pytest

import shimkit
from shimkit._core import wrapping
from support.oracle import CHAINS, EVERYTHING, Pipeline, only
from support.row_oracle import in_worker

PIPELINES = [
    Pipeline("generator", ("shuffle",), shards=1),
    Pipeline("parquet", ("map-async", "filter")),
    Pipeline("parquet", ("map-batched", "shuffle", "filter"), epoch=1),
    Pipeline("table", ("concatenate", "map"), "loader-2"),
]


@pytest.fixture(autouse=True)
def _reversed_order(monkeypatch):
    with only([]):  # The order is settled as a patch is switched on.
        usual = wrapping.tie_break
        monkeypatch.setattr(wrapping, "tie_break", lambda ids: usual(ids)[::-1])
        yield
        monkeypatch.setattr(wrapping, "tie_break", usual)


@pytest.mark.parametrize("pipeline", PIPELINES, ids=str)
def test_resumes_are_exact(pipeline):
    whole = pipeline.reference()
    with only(EVERYTHING):
        for cuts in CHAINS:
            assert pipeline.resumed(cuts, len(whole)) == whole, cuts


def test_a_state_that_is_held_back_for_a_worker_still_warns():
    with only(["datasets-resume-epoch", "datasets-worker-resume"]), in_worker(0, 1):
        stream = Pipeline().build()
        stream.load_state_dict(Pipeline(epoch=1).read(2)[1])
        stream.set_epoch(0)
        with pytest.raises(shimkit.ShimkitWarning, match="ignores the state"):
            list(stream)
