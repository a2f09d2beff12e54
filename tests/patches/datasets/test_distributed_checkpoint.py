"""`torch.distributed.checkpoint` loads into the keys of a fresh state, and wants each of them."""

import itertools

import pytest
import torch.distributed.checkpoint as dcp

from support.oracle import EVERYTHING, Pipeline, only, plain
from support.streams import RELEASE

# Pipelines that get marks, and whose upstream state keeps its keys as it moves.
MARKED = [("generator", ("take", "shuffle"))]
if RELEASE.release < (4, 8, 5):
    MARKED.append(("table", ("map",)))

pytestmark = [
    pytest.mark.filterwarnings("ignore:This shuffle cannot be resumed exactly"),
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]


@pytest.fixture(params=list(itertools.product(MARKED, ("direct", "loader"))), ids=str)
def pipeline(request):
    (source, steps), consumer = request.param
    return Pipeline(source, steps, consumer, shards=1)


def save(state):
    dcp.save({"data": state}, checkpoint_id="checkpoint", no_dist=True)


def rest_after_loading(stream):
    dcp.load({"data": stream}, checkpoint_id="checkpoint", no_dist=True)
    return list(map(plain, stream))


def test_a_round_trip_is_exact(pipeline):
    with only(EVERYTHING):
        taken, state = pipeline.read(3)
        save(state)
        assert taken + rest_after_loading(pipeline.build()) == pipeline.reference()


@pytest.mark.parametrize(("saving", "loading"), [([], EVERYTHING), (EVERYTHING, [])])
def test_it_passes_between_runs_with_and_without_shimkit(pipeline, saving, loading):
    with only([]):
        save(pipeline.read(3)[1])
        expected = rest_after_loading(pipeline.build())
    with only(saving):
        save(pipeline.read(3)[1])
    with only(loading):
        assert rest_after_loading(pipeline.build()) == expected


def test_a_running_stream_keeps_no_mark_when_it_goes_back_to_yesterdays(pipeline):
    with only([]):
        _, state = pipeline.read(3)
        save(state)
        expected, _ = pipeline.read(None, state)
    with only(EVERYTHING):
        stream = pipeline.build()
        items = iter(stream)
        next(items)
        assert rest_after_loading(stream) == expected


def test_another_missing_key_is_still_an_error(pipeline):
    with only([]):
        save(pipeline.read(3)[1])
    with only(EVERYTHING), pytest.raises(dcp.CheckpointException, match=r"Missing key.*step"):
        dcp.load({"data": pipeline.build(), "step": 0}, checkpoint_id="checkpoint", no_dist=True)
