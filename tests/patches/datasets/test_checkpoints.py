"""Checkpoints pass between runs with shimkit and runs without, and between shimkit's releases."""

import copy
import itertools
import json
import pickle
from pathlib import Path

import datasets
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


def test_one_patch_at_most_marks_a_table():
    _, state = Pipeline("table", ("concatenate", "map")).read(2)
    assert len(json.loads(state.get("shimkit", {}).get("marks", "[]"))) <= 1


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


def stored_samples():
    """They are never rewritten. Upstream's part of a state is particular to its release."""
    paths = sorted(SAMPLES.glob(f"format-*/datasets-{streams.RELEASE}.json"))
    assert paths, "no sample of this release: see tests/write_checkpoint_samples.py"
    return [case for path in paths for case in json.loads(path.read_text())]


def test_each_checkpoint_that_a_release_of_shimkit_wrote_still_opens():
    for sample in stored_samples():
        pipeline = Pipeline(**sample["pipeline"])
        with only(EVERYTHING):
            rest, _ = pipeline.read(None, sample["state"])
        assert rest == pipeline.reference()[sample["cut"] :]


def test_a_stream_that_a_release_of_shimkit_pickled_in_mid_pass_still_opens():
    """It was resumed at row 5, and had read 4 more."""
    pickled = (SAMPLES / f"pickles/datasets-{streams.RELEASE}.pickle").read_bytes()
    assert b"shimkit.patches.datasets._cursor" in pickled
    table = datasets.Dataset.from_dict({"i": range(24)})
    fresh = table.to_iterable_dataset().map(dict).shuffle(seed=0, buffer_size=4)
    whole = list(fresh)
    with only(EVERYTHING):
        stream = pickle.loads(pickled)
        assert b"shimkit.patches" not in pickle.dumps(stream)
        fresh.load_state_dict(stream.state_dict())
        assert list(fresh) == whole[9:]
        assert list(stream) == whole[5:]


def skip_to_the_next_shard(state):
    if isinstance(state, dict):
        if "shard_idx" in state:
            state.update(shard_idx=1, shard_example_idx=0)
        state = list(state.values())
    if isinstance(state, list):
        for part in state:
            skip_to_the_next_shard(part)


@pytest.mark.filterwarnings("ignore:This shuffle cannot be resumed exactly")
@pytest.mark.parametrize("steps", [("map",), ("filter",), ("map-batched",), ("shuffle-tiny",)])
def test_an_edited_position_is_honoured(steps):
    pipeline = Pipeline("parquet", steps, shards=2, rows=61)
    with only(EVERYTHING):
        _, state = pipeline.read(7)
        skip_to_the_next_shard(state)
        rest, _ = pipeline.read(None, state)
    with unpatched():
        assert rest == pipeline.read(None, state)[0] != pipeline.reference()[7:]


def test_an_edited_position_is_honoured_without_a_checksum_too():
    """shimkit 0.1.0 wrote none."""
    pipeline = Pipeline("parquet", ("filter",), shards=2)
    _, state = pipeline.read(2)
    edit_entries(state, lambda entry: entry.pop("position"))
    assert pipeline.read(None, state)[0] == pipeline.reference()[2:]
    skip_to_the_next_shard(state)
    with unpatched():
        expected, _ = pipeline.read(None, state)
    assert pipeline.read(None, state)[0] == expected


def test_the_shard_that_an_edit_skips_is_not_opened(tmp_path):
    def build():
        files = [str(tmp_path / f"{index}.parquet") for index in range(2)]
        stream = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
        return stream.filter(bool)

    for index in range(2):
        datasets.Dataset.from_dict({"i": [index] * 5}).to_parquet(f"{index}.parquet")
    first, resumed = build(), build()
    next(iter(first))
    state = first.state_dict()
    (tmp_path / "0.parquet").write_text("damaged")
    skip_to_the_next_shard(state)
    resumed.load_state_dict(state)
    assert {row["i"] for row in resumed} == {1}


def edit_entries(state, edit):
    if "shimkit" in state:
        entries = json.loads(state["shimkit"]["marks"])
        for entry in entries:
            edit(entry)
        state["shimkit"]["marks"] = json.dumps(entries)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda mark: mark.pop("yielded"), "lacks the field 'yielded'"),
        (lambda mark: mark["anchors"][0].pop("rng"), "anchors lacks the field 'rng'"),
        (lambda mark: mark.update(yielded="3"), "yielded is '3', where int"),
    ],
)
def test_a_damaged_mark_is_a_clear_error(damage, message):
    pipeline = Pipeline("generator", ("shuffle",), shards=1)
    with only(EVERYTHING):
        _, state = pipeline.read(3)
        edit_entries(state, lambda entry: damage(entry["mark"]))
        with pytest.raises(ValueError, match=f"damaged.*{message}"):
            pipeline.build().load_state_dict(state)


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
