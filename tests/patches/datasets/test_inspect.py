"""What `shimkit inspect` says of a stream's or a loader's state is what a resume then does."""

import collections
import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from shimkit._inspect.search import checkpoints_at
from support.inspection import inspect
from support.oracle import Pipeline, only
from support.patches import switched

STEPS = [
    (),
    ("shuffle",),
    ("map",),
    ("filter",),
    ("map-batched",),
    ("shuffle", "map"),
    ("map", "shuffle"),
    ("filter", "shuffle"),
    ("shuffle", "map-growing"),
    ("interleave",),
    ("batch",),
    ("skip",),
    ("torch",),
]

pytestmark = pytest.mark.filterwarnings("ignore::shimkit.ShimkitWarning")


def saved(state, name="state.pt"):
    torch.save(state, name)
    return Path(name)


@pytest.mark.parametrize("consumer", ["direct", "loader", "iter"])
@pytest.mark.parametrize(("source", "shards"), [("generator", 1), ("table", 1), ("table", 2)])
def test_a_verdict_is_never_contradicted(source, shards, consumer):
    wrong, said = [], collections.Counter()
    for off in ([], ["all"]):
        with switched(off=off):
            pipelines = [Pipeline(source, steps, consumer, shards, rows=32) for steps in STEPS]
            wholes = {each: each.read()[0] for each in pipelines}
            cuts = [(each, cut) for each in pipelines for cut in (2, len(wholes[each]) - 1)]
            states = [each.read(cut)[1] for each, cut in cuts]
        for (pipeline, cut), state in zip(cuts, states, strict=True):
            verdict = checkpoints_at(saved(state))[0].verdict.value
            said[verdict] += 1
            if verdict != "unproven":
                is_exact = pipeline.read(state=state)[0] == wholes[pipeline][cut:]
                wrong += [(str(pipeline), off, cut, verdict)] * (is_exact != (verdict == "exact"))
    assert wrong == []
    assert said["exact"] >= 8


@pytest.mark.parametrize("consumer", ["loader", "loader-2"])
def test_it_counts_the_rows_of_a_lost_buffer(consumer):
    pipeline = Pipeline("generator", ("shuffle",), consumer, 1 + (consumer == "loader-2"), 96)
    with only([]):
        whole, (first, state) = pipeline.read()[0], pipeline.read(10)
    lost = sum(map(len, whole)) - sum(map(len, first + pipeline.read(state=state)[0]))
    record = inspect(saved(state))
    assert lost > 0
    assert record["verdict"] == "loses rows"
    assert f"about {lost} rows" in record["said"]


def test_a_state_from_behind_workers():
    for off, verdict in ([], "fails"), (["all"], "starts over"):
        with switched(off=off):
            stream = Pipeline().build()
            batches = iter(torch.utils.data.DataLoader(stream, num_workers=2))
            next(batches), next(batches)
            assert inspect(saved(stream.state_dict()))["verdict"] == verdict


def test_a_loader_whose_stream_has_lost_its_position_replays():
    pipeline = Pipeline(consumer="loader")
    state = pipeline.read(3)[1] | {"dataset_state": Pipeline().build().state_dict()}
    record = inspect(saved(state))
    assert (record["verdict"], record["positions"][0]["way_back"]) == ("exact", "replays")
    assert pipeline.read(state=state)[0] == pipeline.read()[0][3:]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_any_way_to_save_a_state():
    state = {"step": 3, "data": Pipeline(steps=("shuffle",)).read(3)[1]}
    torch.save(state, "old.pt", _use_new_zipfile_serialization=False)
    Path("state.pkl").write_bytes(pickle.dumps(state))
    Path("state.json").write_text(json.dumps(state, default=lambda array: array.tolist()))
    dcp.save(state | {"weights": torch.ones(3)}, checkpoint_id="sharded")
    for path in (saved(state), "old.pt", "state.pkl", "state.json", "sharded"):
        record = inspect(path)
        assert (record["verdict"], record["step"]) == ("exact", 3), path
        assert "datasets-exact-shuffle" in record["patches"]
