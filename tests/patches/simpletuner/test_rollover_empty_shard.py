"""The real rollover, re-bucketing and split on Gloo ranks; the rig stands in for the model."""

import io
import random
import shutil
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from packaging.version import Version

import shimkit
from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._rigs.simpletuner_job import Job
from support.patches import assert_three_ways, check_verdicts, switched

ID = "simpletuner-rollover-empty-shard"
PHRASE = "Dataset produced no usable samples"
RELEASE = Version(version("simpletuner"))
AFFECTED = Version("4.6.1") > RELEASE
CAN_OVERSUBSCRIBE = Version("4.6.0") <= RELEASE
CAN_SCHEDULE = Version("3.3.4") <= RELEASE
# Upstream's own check takes over from 4.6.1.
STOPPED = shimkit.EmptyShardError if AFFECTED else ValueError


class After(NamedTuple):
    samples: int
    rebuilds: int
    error: ValueError | None


def samples_in(backend):
    buckets = backend["metadata_backend"].aspect_ratio_bucket_indices
    return [path for bucket in buckets.values() for path in bucket]


def roll_over(job, backend, epoch=2):
    error = None
    try:
        job.trainer._epoch_rollover(epoch)
    except ValueError as raised:
        if PHRASE not in str(raised):
            raise
        error = raised
    return After(len(samples_in(backend)), backend["vaecache"].rebuilds, error)


def on_ranks(function, world_size=2):
    return results_of(run_ranks(lambda rank: function(), world_size))


def shrink(before, after, world_size=2, *, epoch=2, options=None, **dataset):
    """Start with buckets of `before` images, and roll over with `after` of them left."""

    def rank():
        job = Job(Path.cwd(), **(options or {}))
        backend = job.add_dataset("photos", before, **dataset)
        job.set_images("photos", after)
        return roll_over(job, backend, epoch)

    return on_ranks(rank, world_size)


def assert_stopped(*ranks):
    assert [(each.samples, each.rebuilds, type(each.error)) for each in ranks] == [
        (0, 0, STOPPED)
    ] * len(ranks)


def sampler_of(backend):
    from simpletuner.helpers.multiaspect.sampler import MultiAspectSampler

    metadata = backend["metadata_backend"]
    return MultiAspectSampler(
        id=backend["id"],
        metadata_backend=metadata,
        data_backend=metadata.data_backend,
        model=SimpleNamespace(),
        accelerator=metadata.accelerator,
        batch_size=metadata.batch_size,
    )


def test_the_fault_shows_without_the_patch_only_on_affected_releases():
    assert_three_ways(ID, affected=AFFECTED)


def test_shimkit_check_gives_its_verdict():
    assert check_verdicts(ID) == {ID: "fixed" if AFFECTED else "not-needed"}


def test_eight_ranks_start_on_buckets_of_eight_and_the_last_four_stop_at_buckets_of_four():
    def rank():
        job = Job(Path.cwd())
        backend = job.add_dataset("photos", [8, 8])
        at_start = len(samples_in(backend)), refusal_at_start_up(job, backend)
        job.set_images("photos", [4, 4])
        return at_start, roll_over(job, backend)

    at_start, after = zip(*on_ranks(rank, 8), strict=True)
    assert at_start == ((2, None),) * 8
    assert after[:4] == (After(2, 1, None),) * 4
    assert_stopped(*after[4:])


def test_without_the_patch_the_last_four_of_eight_ranks_fail_later_in_the_sampler():
    def rank():
        job = Job(Path.cwd())
        backend = job.add_dataset("photos", [8, 8])
        sampler = sampler_of(backend)
        job.set_images("photos", [4, 4])
        job.trainer._epoch_rollover(2)
        return len(next(iter(sampler)))

    with switched(off=[ID]):
        outcomes = run_ranks(lambda _: rank(), 8)
    assert results_of(outcomes[:4]) == [1] * 4
    for outcome in outcomes[4:]:
        assert ("No images found in the dataset" if AFFECTED else PHRASE) in outcome.value


def refusal_at_start_up(job, backend):
    """Return the class of the error with which start-up refuses this rank's shard, if it does."""
    from simpletuner.helpers.data_backend import factory

    if not hasattr(factory, "FactoryRegistry"):
        # 2.2.0 asks this in the middle of a function that needs a model.
        return None if len(backend["metadata_backend"]) else ValueError
    registry = factory.FactoryRegistry.__new__(factory.FactoryRegistry)
    registry.args, registry.accelerator = job.trainer.config, job.accelerator
    try:
        registry._handle_config_versioning(backend["config"], backend)
    except ValueError as error:
        if PHRASE not in str(error):
            raise
        return type(error)
    return None


def test_start_up_on_buckets_of_four_is_refused_by_upstream_and_not_by_the_patch():
    def rank():
        job = Job(Path.cwd())
        return refusal_at_start_up(job, job.add_dataset("photos", [4, 4]))

    assert on_ranks(rank, 8) == [None] * 4 + [ValueError] * 4


def test_one_sample_for_a_batch_of_four_keeps_training_on_recycled_samples():
    def rank():
        job = Job(Path.cwd())
        backend = job.add_dataset("photos", [32], batch_size=4, repeats=3)
        sampler = sampler_of(backend)
        job.set_images("photos", [8])
        return roll_over(job, backend), len(next(iter(sampler)))

    assert on_ranks(rank, 8) == [(After(1, 1, None), 4)] * 8


def test_a_shard_with_samples_but_no_full_batch_goes_on():
    def rank():
        job = Job(Path.cwd())
        backend = job.add_dataset("photos", [8], batch_size=3)
        job.set_images("photos", [3])
        return roll_over(job, backend), len(backend["metadata_backend"])

    assert on_ranks(rank) == [(After(2, 1, None), 2), (After(1, 1, None), 0)]


def test_random_crops_scatter_four_images_over_buckets_that_reach_only_rank_0():
    def rank():
        job = Job(Path.cwd())
        backend = job.add_dataset(
            "photos",
            [4],
            repeats=3,
            vae_cache_clear_each_epoch=False,
            crop=True,
            crop_aspect="random",
            crop_aspect_buckets=[1.0],
        )
        at_start = len(samples_in(backend))
        backend["config"]["crop_aspect_buckets"] = [0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0]
        random.seed(4)  # Draws four different aspects.
        return at_start, roll_over(job, backend)

    at_start, after = zip(*on_ranks(rank, 4), strict=True)
    assert at_start == (1, 1, 1, 1)
    assert after[0] == After(4, 1, None)
    assert_stopped(*after[1:])


def test_a_dataset_emptied_on_every_rank_stops_every_rank():
    assert_stopped(*shrink([2], [0]))


def test_the_message_names_the_empty_dataset_and_only_remedies_that_help():
    def rank():
        job = Job(Path.cwd())
        job.add_dataset("healthy", [2])
        backend = job.add_dataset("photos", [2])
        job.set_images("photos", [1])
        return roll_over(job, backend, epoch=3)

    message = str(on_ranks(rank)[1].error)
    expected = [f"(id=photos) {PHRASE}", "epoch 3", "re-bucketing", "filtered out of the cache"]
    expected += ["fewer GPUs", "more samples", *(["empty shard", "rank 1 of 2"] * AFFECTED)]
    assert [words for words in expected if words not in message] == []
    assert [words for words in ("batch", "accumulation", "repeats") if words in message] == []
    assert ("--allow_dataset_oversubscription" in message) == CAN_OVERSUBSCRIBE


def test_oversubscription_helps_on_the_releases_where_the_message_offers_it():
    _, last = shrink([2], [1], options={"allow_dataset_oversubscription": True})
    if CAN_OVERSUBSCRIBE:
        assert last == After(1, 1, None)
    else:
        assert_stopped(last)


class FolderClient:
    """Stands in for boto3's client, and so for the network: keys are paths in the test's folder."""

    exceptions = SimpleNamespace(NoSuchKey=FileNotFoundError)

    def head_object(self, Bucket, Key):
        Path(Key).stat()

    def get_object(self, Bucket, Key):
        return {"Body": io.BytesIO(Path(Key).read_bytes())}

    def put_object(self, Body, Bucket, Key):
        Path(Key).write_text(Body)

    def get_paginator(self, operation):
        page = {"Contents": [{"Key": str(path)} for path in Path.cwd().rglob("*.png")]}
        return SimpleNamespace(paginate=lambda **_: [page])


def test_a_dataset_on_s3_is_covered(monkeypatch):
    from simpletuner.helpers.data_backend.aws import S3DataBackend

    monkeypatch.setattr("boto3.client", lambda *_, **__: FolderClient())
    # 4.6.0 leaves three methods abstract that bucketing does not use.
    monkeypatch.setattr(S3DataBackend, "__abstractmethods__", frozenset())
    first, last = shrink([2], [1], storage=S3DataBackend("photos", "bucket", accelerator=None))
    assert first == After(1, 1, None)
    assert_stopped(last)


def test_the_first_epoch_is_left_alone():
    assert shrink([1], [1], epoch=1) == [After(1, 0, None), After(0, 0, None)]


@pytest.mark.parametrize(
    "dataset",
    [
        {"dataset_type": "eval"},
        {"dataset_type": "conditioning"},
        {"vae_cache_clear_each_epoch": False},
    ],
    ids=str,
)
def test_a_dataset_that_is_not_split_again_is_left_alone(dataset):
    assert shrink([1], [1], **dataset) == [After(1, 0, None), After(0, 0, None)]


@pytest.mark.parametrize(
    ("settings", "is_trained_on"),
    [
        ({"start_epoch": 3}, not CAN_SCHEDULE),
        ({"start_step": 100}, not CAN_SCHEDULE),
        ({"end_epoch": 1}, not CAN_SCHEDULE),
        ({"start_epoch": 2, "end_epoch": 2}, True),
        ({"probability": 0}, False),
        ({"options": {"eval_dataset_id": "photos"}}, False),
        ({"options": {"eval_dataset_id": ["photos"]}}, False),
        ({"options": {"eval_dataset_id": "photos-held-out"}}, True),
    ],
    ids=str,
)
def test_only_a_dataset_that_this_epoch_trains_on_stops_a_rank(settings, is_trained_on):
    _, last = shrink([2], [1], **settings)
    if is_trained_on or not AFFECTED:  # Upstream's own check makes no such exception.
        assert_stopped(last)
    else:
        assert last == After(0, 1, None)


def test_a_metadata_backend_that_tops_its_shard_up_after_super_is_left_alone():
    from simpletuner.helpers.metadata.backends.discovery import DiscoveryMetadataBackend

    class TopsUp(DiscoveryMetadataBackend):
        def split_buckets_between_processes(self, **options):
            whole = dict(self.aspect_ratio_bucket_indices)
            super().split_buckets_between_processes(**options)
            if not any(self.aspect_ratio_bucket_indices.values()):
                self.aspect_ratio_bucket_indices = whole

    assert shrink([2], [1], metadata_class=TopsUp) == [After(1, 1, None)] * 2


def test_a_rollover_leaves_the_backends_as_it_found_them_also_when_it_raises():
    def rank():
        job = Job(Path.cwd())
        hooked = job.add_dataset("hooked", [2])["metadata_backend"]
        hook = hooked.split_buckets_between_processes = hooked.split_buckets_between_processes
        backend = job.add_dataset("photos", [2])
        job.set_images("photos", [0])
        after = roll_over(job, backend)
        is_bare = "split_buckets_between_processes" not in vars(backend["metadata_backend"])
        return after, is_bare, hooked.split_buckets_between_processes is hook

    for after, is_bare, keeps_its_hook in on_ranks(rank):
        assert_stopped(after)
        assert is_bare
        assert keeps_its_hook


def test_healthy_rollovers_deal_the_same_samples_with_and_without_the_patch(tmp_path):
    def rank():
        random.seed(0)
        job = Job(tmp_path / "job")
        backend = job.add_dataset("photos", [5, 4])
        deals = [(roll_over(job, backend, epoch), samples_in(backend)) for epoch in (1, 2, 3)]
        return deals, random.random()

    def run_afresh():
        (tmp_path / "job").mkdir()
        results = on_ranks(rank)
        shutil.rmtree(tmp_path / "job")
        return results

    with switched(off=[ID]):
        unpatched = run_afresh()
    assert run_afresh() == unpatched
    assert [deals[-1][0] for deals, _ in unpatched] == [After(5, 2, None), After(4, 2, None)]
