"""Checkpoints pass between runs with shimkit and runs without, and between shimkit's releases."""

import copy
import itertools
import json
from pathlib import Path

import pytest

from support import streams
from support.oracle import EVERYTHING, Pipeline, only
from support.patches import switched

PIPELINES = [
    Pipeline("parquet", steps, consumer)
    for steps in [(), ("map",), ("map-batched",), ("filter",), ("map", "filter"), ("map-async",)]
    for consumer in ("direct", "loader")
]
SHUFFLED = Pipeline("table", ("map", "shuffle-tiny", "filter"), shards=1, rows=61)
SAMPLES = Path(__file__).with_name("checkpoints")


def unpatched():
    return switched(off=["all"])


@pytest.mark.parametrize("pipeline", PIPELINES, ids=str)
def test_yesterdays_checkpoint_resumes_as_it_did_and_exactly_from_then_on(pipeline):
    with unpatched():
        _, state = pipeline.read(3)
        rest, _ = pipeline.read(None, copy.deepcopy(state))
    taken, state = pipeline.read(2, state)
    assert taken + pipeline.read(None, state)[0] == rest


@pytest.mark.parametrize("pipeline", [*PIPELINES[::2], SHUFFLED], ids=str)
def test_a_checkpoint_is_upstreams_own_plus_one_key(pipeline):
    with only(EVERYTHING):
        _, ours = pipeline.read(3)
    with unpatched():
        _, theirs = pipeline.read(3)
        assert {key: ours[key] for key in ours if key != "shimkit"} == theirs
        assert pipeline.read(None, ours)[0] == pipeline.read(None, theirs)[0]


@pytest.mark.parametrize("step", ["map", "filter", "batch"])
def test_a_mixed_source_whose_share_is_all_arrow_saves_plain_data(step):
    """Only the running pipeline reads tables: the whole one has a generator in it."""
    pipeline = Pipeline("generator", ("concatenate", "interleave", step, "node-split-2"), shards=1)
    taken, state = pipeline.read(1)
    assert state.keys() == pipeline.build().state_dict().keys()
    assert taken + pipeline.read(None, state)[0] == pipeline.reference()


def test_a_plain_pipeline_gains_no_key():
    with only(EVERYTHING):
        assert "shimkit" not in Pipeline().read(3)[1]


def test_loading_leaves_the_callers_state_alone():
    with only(EVERYTHING):
        _, state = SHUFFLED.read(30)
        before = copy.deepcopy(state)
        assert SHUFFLED.read(None, state)[0] == SHUFFLED.read(None, state)[0]
    assert state == before


def test_a_state_saved_after_disabling_in_mid_pass_is_exact_with_the_patches_back_on():
    with only(EVERYTHING):
        stream = SHUFFLED.build()
        rows = iter(stream)
        taken = list(itertools.islice(rows, 3))
        with unpatched():
            taken += itertools.islice(rows, 3)
            state = stream.state_dict()
        assert taken + SHUFFLED.read(None, state)[0] == SHUFFLED.reference()


def test_a_checkpoint_of_each_format_still_opens():
    """The samples are never rewritten. Upstream's part of a state is particular to its release."""
    samples = sorted(SAMPLES.glob(f"format-*/datasets-{streams.RELEASE}.json"))
    if not samples:
        pytest.skip("no sample was written on this release")
    for sample in (case for path in samples for case in json.loads(path.read_text())):
        pipeline = Pipeline(**sample["pipeline"])
        with only(EVERYTHING):
            rest, _ = pipeline.read(None, sample["state"])
        assert rest == pipeline.reference()[sample["cut"] :]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"format": 2, "marks": "[]"}, "format 2.*Upgrade shimkit"),
        ("nonsense", "format None"),
        ({"format": 1, "marks": "[{"}, "damaged"),
        ({"format": 1}, "damaged"),
    ],
)
def test_an_unreadable_entry_is_a_clear_error(entry, message):
    with only(EVERYTHING):
        _, state = SHUFFLED.read(3)
        with pytest.raises(ValueError, match=message):
            SHUFFLED.build().load_state_dict(state | {"shimkit": entry})
