import functools
from unittest import mock

import datasets
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from shimkit._core.engine import ENGINE
from shimkit._streams import deferred_maps, shuffle_replay
from support import streams
from support.oracle import (
    CHAINS,
    CONSUMERS,
    END,
    EVERYTHING,
    EXHAUSTED,
    GRID,
    ROW_PATCHES,
    Pipeline,
    only,
)
from support.patches import state_of

PIPELINES = st.builds(
    Pipeline,
    source=st.sampled_from(list(streams.SOURCES)),
    steps=st.lists(st.sampled_from(list(streams.STEPS)), max_size=4).map(tuple),
    # Workers take longest, so they come up least.
    consumer=st.sampled_from([*CONSUMERS, *(name for name in CONSUMERS if name[-1].isalpha())]),
    shards=st.integers(1, 4),
    rows=st.sampled_from([24, 61]),
    epoch=st.integers(0, 1),
)
CUTS = st.lists(
    st.integers(0, 45) | st.sampled_from([0, 1, END, EXHAUSTED]), min_size=1, max_size=4
)


# Each resume forks the workers anew, so for them the same kinds of cut are in one chain.
CHAINS_WITH_WORKERS = [(0, 2, 1, 0, 5, END)]


@functools.cache
def references():
    """All under one switch, which takes as long as a few reads."""
    with only(ROW_PATCHES):
        return {pipeline: pipeline.reference() for pipeline in GRID}


def assert_exact(pipeline, whole, patch_ids, chains):
    with only(patch_ids):
        assert pipeline.read()[0] == whole
        for cuts in chains:
            assert pipeline.resumed(cuts, len(whole)) == whole, cuts


@pytest.mark.parametrize("pipeline", GRID, ids=str)
def test_grid(pipeline):
    whole = references()[pipeline]
    if whole is None:
        pytest.skip("this release cannot run the pipeline even once")
    chains = CHAINS_WITH_WORKERS if pipeline.consumer[-1].isdigit() else CHAINS
    assert_exact(pipeline, whole, EVERYTHING, chains)


def test_the_release_can_run_most_of_the_grid():
    direct = [pipeline for pipeline in GRID if pipeline.consumer == "direct"]
    assert sum(references()[pipeline] is not None for pipeline in direct) > 0.9 * len(direct)


@settings(max_examples=80)
@given(pipeline=PIPELINES, cuts=CUTS, rows_per_anchor=st.sampled_from([1, 1, 5, 1000]))
def test_any_pipeline_resumes_exactly(pipeline, cuts, rows_per_anchor):
    whole = pipeline.reference()
    assume(whole is not None)
    # So that short streams and small buffers take the paths that large ones do.
    limits = {"LEAST_ROWS_PER_ANCHOR": rows_per_anchor, "SMALLEST_FOLLOWED_BUFFER": 4}
    with (
        mock.patch.multiple(shuffle_replay, **limits),
        mock.patch.object(deferred_maps, "TRIAL_ROWS", 2),
    ):
        assert_exact(pipeline, whole, EVERYTHING, [cuts])


@settings(max_examples=40)
@given(pipeline=PIPELINES, chosen=st.sets(st.sampled_from(EVERYTHING)))
def test_any_set_of_patches_leaves_an_uninterrupted_stream_alone(pipeline, chosen):
    whole = pipeline.reference()
    assume(whole is not None)
    assert_exact(pipeline, whole, [*chosen, *ROW_PATCHES], [])


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_relink_alone_mends_any_number_of_resumes(consumer):
    pipeline = Pipeline(consumer=consumer, rows=60)
    assert_exact(pipeline, pipeline.reference(), ["datasets-state-relink"], [(2, 2, 3, 2)])


def test_on_a_build_of_unknown_version_the_patches_are_harmless(monkeypatch):
    """Every patch is put on this release, needed or not, as on a development build."""
    if streams.RELEASE.release < (4, 8):  # No build is that old, and some targets are missing.
        patch_ids = [each for each in EVERYTHING if each not in ROW_PATCHES]
    else:
        patch_ids = EVERYTHING
    patch_ids = [each for each in patch_ids if "column" not in each or streams.RELEASE.major >= 5]
    steps = [("map", "filter"), ("map-async", "node-split-3"), ("arrow", "shuffle")]
    pipelines = [Pipeline("parquet", each, "iter") for each in steps]
    streams_before = [pipeline.reference() for pipeline in pipelines]
    with only([]), monkeypatch.context() as changes:
        changes.setattr(datasets, "__version__", "main")
        changes.setattr(ENGINE, "ruled_out_by_probe", set())
        for pipeline, whole in zip(pipelines, streams_before, strict=True):
            assert_exact(pipeline, whole, patch_ids, CHAINS)
        with only(patch_ids):
            assert state_of("datasets-map-resume") == "applied"
