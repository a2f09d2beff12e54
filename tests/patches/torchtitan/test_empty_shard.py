"""The real loaders, over JSON files. A byte tokenizer stands in for a model's."""

import copy
import itertools
import pickle
from importlib.metadata import version
from pathlib import Path

import datasets
import torch
from packaging.version import Version

from shimkit._rigs import torchtitan_loader
from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._shards.verdict import SPIN_PASSES
from shimkit.patches.torchtitan import _spin
from support import shards
from support.patches import assert_three_ways, switched
from support.shards import assert_reported, completed, unguarded

torchtitan_loader.import_loader()

NAME = "torchtitan"
RELEASE = Version(version("torchtitan"))
GRAIN = Version("0.4") <= RELEASE
TEXT = "some text to train on"


def since(first, until="99"):
    """Define a test only for the releases that have its feature."""
    return lambda test: test if Version(first) <= RELEASE < Version(until) else None


def steps(loader, count=4):
    """Read like a trainer, with a collective in each step."""
    labels = []
    for batch in itertools.islice(loader, count):
        torch.distributed.all_reduce(torch.ones(1))
        labels.append((batch.labels if GRAIN else batch[1]).tolist())
    return labels


def reading(files, count=4, **options):
    paths = torchtitan_loader.write_files(files)
    return lambda rank: steps(torchtitan_loader.build_loader(paths, rank, **options), count)


def assert_hangs(job):
    assert [outcome.kind for outcome in unguarded(job, shards.HANG)] == ["hung", "hung"]


def test_reproducer():
    assert_three_ways("torchtitan-empty-shard", affected=True)


def test_a_filter_that_leaves_a_rank_nothing():
    job = reading([[TEXT, "drop"]])
    assert_reported(run_ranks(job)[1], NAME, 1, 0)
    assert_hangs(job)


def test_fewer_rows_than_ranks():
    job = reading([[TEXT]])
    assert_reported(run_ranks(job)[1], NAME, 1, 0)
    if GRAIN:
        assert unguarded(job)[1][:2] == ("returned", [])
    else:
        assert_hangs(job)


def test_slow_passes_are_given_up_on_sooner(monkeypatch):
    monkeypatch.setattr(_spin, "_SLOW_SECONDS", 0)
    assert "from 10 passes in a row" in run_ranks(reading([[TEXT, "drop"]]))[1].value


def test_a_shard_that_runs_dry_later():
    seen = itertools.count()

    def job(rank):
        def is_kept(row):
            return rank == 0 or next(seen) < 2

        return steps(torchtitan_loader.build_loader(paths, rank, is_kept=is_kept), 50)

    paths = torchtitan_loader.write_files([[TEXT], [TEXT]])
    assert_reported(run_ranks(job)[1], NAME, 1, 2)


@since("0.2.2", until="0.4")
def test_more_workers_than_files():
    job = reading([[TEXT], [TEXT]], num_workers=2)
    # Whichever rank gets there first takes its peer down.
    reports = [each.value for each in run_ranks(job) if each.error == "EmptyShardError"]
    assert reports
    assert all("Worker 1 of 2 got no sample" in report for report in reports)


@since("0.2.2", until="0.4")
def test_more_workers_than_files_spin_without_the_guard():
    paths = torchtitan_loader.write_files([[TEXT], [TEXT]])

    def job(rank):
        return steps(
            torchtitan_loader.build_loader(paths, rank, num_workers=2, timeout=shards.HANG)
        )

    assert any("timed out" in str(outcome.value) for outcome in unguarded(job))


def chat(rank, texts):
    from torchtitan.components.dataloader import ParallelAwareDataloader

    def messages(row):
        return [{"role": "user", "content": "q"}, {"role": "assistant", "content": row["text"]}]

    rows = datasets.Dataset.from_dict({"text": texts})
    dataset = torchtitan_loader.text_module().ChatDataset(
        rows, torchtitan_loader.Bytes(), messages, 8, rank, 2, True
    )
    return steps(ParallelAwareDataloader(dataset, rank, 2, batch_size=1))


@since("0.3", until="0.4")
def test_chat_rows_that_are_all_too_long():
    def job(rank):
        return chat(rank, [TEXT if rank else "a"] * 4)

    outcome = run_ranks(job)[1]
    assert_reported(outcome, NAME, 1, 0)
    assert "from 2 passes in a row" in outcome.value
    assert_hangs(job)
    assert all(completed(lambda rank: chat(rank, ["a", "a", "a", TEXT])))


@since("0", until="0.4")
def test_a_table_resumed_at_the_end_of_a_pass():
    paths = torchtitan_loader.write_files([["1234567"] * 4])

    def job(rank):
        loader, resumed = (
            torchtitan_loader.build_loader(paths, rank, streaming=False) for _ in range(2)
        )
        steps(loader, 2)
        assert loader.dataset._sample_idx == len(loader.dataset._data)
        resumed.load_state_dict(loader.state_dict())
        return steps(resumed)

    assert completed(job) == results_of(unguarded(job))


@since("0", until="0.4")
def test_an_empty_finite_dataset_only_warns():
    paths = torchtitan_loader.write_files([[TEXT]])

    def job(rank):
        return len(list(torchtitan_loader.build_loader(paths, rank, endless=False)))

    assert [len(warned) for _, warned in completed(shards.with_warnings(job))] == [0, 1]
    assert "empty shard on rank 1 of 2" in str(completed(shards.strictly(job))[1])


@since("0.4")
def test_rows_in_the_shuffle_window_are_not_taken_for_rejected():
    job = reading([["drop", TEXT]] * 2, shuffle=True, streaming_shuffle_buffer_size=3 * SPIN_PASSES)
    assert completed(job) == results_of(unguarded(job))


def test_a_stream_that_is_empty_for_a_pass_recovers():
    # Each pass deals the two files anew, so each rank has passes with nothing to keep.
    job = reading([[TEXT], ["drop"]], 12, **({"shuffle": True} if GRAIN else {}))
    on = completed(job)
    assert [len(labels) for labels in on] == [12, 12]
    assert on == results_of(unguarded(job))


def test_a_tiny_shard_may_take_many_passes_to_fill_a_batch():
    paths = torchtitan_loader.write_files([["", ""]])

    def job(rank):
        return len(
            steps(torchtitan_loader.build_loader(paths, rank, length=2 * SPIN_PASSES + 20), 1)
        )

    assert completed(job) == [1, 1]


def test_a_healthy_run_and_its_resume_are_identical():
    paths = torchtitan_loader.write_files(
        [[f"{TEXT} {file}{row}" for row in range(2)] for file in range(4)]
    )

    def job(rank):
        torch.manual_seed(0)
        loader, resumed = (torchtitan_loader.build_loader(paths, rank) for _ in range(2))
        before = steps(loader, 5)
        state = pickle.loads(pickle.dumps(copy.deepcopy(loader.state_dict())))
        resumed.load_state_dict(state)
        collectives = torch.distributed.group.WORLD._get_sequence_number_for_group()
        return before, state, steps(resumed, 15), collectives, torch.get_rng_state().tolist()

    with switched(off=["torchtitan-resume-settings"]):  # Its state lists the patches in force.
        shards.assert_same_when_unguarded(job)


def starved(rank):
    torch.distributed.init_process_group("gloo")
    steps(torchtitan_loader.build_loader([str(Path("part-0.jsonl").resolve())], rank))


def test_torchrun_ends_the_job():
    torchtitan_loader.write_files([[TEXT, "drop"]])
    message = f"{NAME}: empty shard on rank 1 of 2 in epoch 0"
    assert "passes in a row" in shards.assert_torchrun_fails(__file__, "starved", message)
