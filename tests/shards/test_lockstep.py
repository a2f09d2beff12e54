"""`shimkit.lockstep` in plain DDP. The libraries' loaders are tested with their guards."""

import copy
import os
import pickle
import random
import time
from pathlib import Path

import datasets
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shimkit
from shimkit._rigs.ranks import run_ranks
from support import shards
from support.docs import assert_examples_run
from support.shards import Passes, completed, observe


def train(loader, epochs):
    model, steps = torch.nn.parallel.DistributedDataParallel(shards.Net()), []
    for _ in range(epochs):
        steps.append(0)
        for batch in loader:
            model(batch["x"])["loss"].backward()
            steps[-1] += 1
        dist.barrier()
    return steps, shards.fingerprint(model)


def test_plain_ddp_hangs_without_it():
    job = lambda rank: train(DataLoader(Passes(2 if rank else 4)), 2)  # noqa: E731
    shards.assert_stuck(shards.unguarded(job))


@pytest.mark.parametrize("seed", range(4))
def test_each_pass_ends_with_the_shortest(seed):
    sizes = shards.random_passes(random.Random(seed), ranks=3)
    seen = observe(lambda rank: train(shimkit.lockstep(DataLoader(Passes(*sizes[rank]))), 4)[0], 3)
    assert seen.results == [list(map(min, *sizes))] * 3
    assert len(seen.warnings) == (sizes != [sizes[0]] * 3)


def test_it_says_what_went_unread():
    def job(rank):
        return list(shimkit.lockstep(range([12, 10, 6][rank])))

    seen = observe(job, 3)
    assert seen.results == [list(range(6))] * 3
    assert "rank 2 ran out after 6 batches" in seen.warnings[0]
    assert "unread on ranks 0-1: at least 10 more in all" in seen.warnings[0]


def test_strict_mode_stops_all_ranks(monkeypatch):
    monkeypatch.setenv("SHIMKIT_STRICT", "1")
    seen = observe(lambda rank: list(shimkit.lockstep(range(2 + rank))))
    assert [outcome.error for outcome in seen.outcomes] == ["ShimkitWarning"] * 2


def test_the_vote_gives_up_when_the_job_would():
    def batches(rank):
        yield 0
        time.sleep(600 * rank)

    def job(rank):
        try:
            return list(shimkit.lockstep(batches(rank)))
        finally:
            Path("ended").touch()

    seen = run_ranks(job, deadline=60, timeout=5, until=lambda: has_ended_for(0.5))
    assert "Timed out waiting 5000ms" in seen[0].value


def has_ended_for(seconds):
    return Path("ended").exists() and time.time() > Path("ended").stat().st_mtime + seconds


def test_a_vote_that_cannot_connect_names_the_setting():
    def job(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "no-such-one"
        return list(shimkit.lockstep(range(2)))

    for outcome in run_ranks(job):
        assert outcome.value.startswith("shimkit.lockstep votes on a Gloo group of its own")
        assert "Set GLOO_SOCKET_IFNAME" in outcome.value


def test_even_shards_are_bit_identical_and_the_training_group_is_left_alone():
    def job(wrap):
        random.seed(0)
        return train(wrap(DataLoader([shards.row(n) for n in range(4)], shuffle=True)), 2)

    assert completed(lambda rank: job(shimkit.lockstep)) == completed(lambda rank: job(lambda x: x))


def test_a_state_from_after_a_cut_pass_starts_the_next_on_all_ranks():
    def job(rank):
        def build():
            return shimkit.lockstep(StatefulDataLoader(range(2 if rank else 5)))

        first, second = build(), build()
        whole = [int(batch) for batch in first]
        second.load_state_dict(first.state_dict())
        return whole, [int(batch) for batch in second]

    assert observe(job).results == [([0, 1], [0, 1])] * 2


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_the_pass_after_a_resumed_one_that_was_cut_is_whole(kind):
    def job(rank):
        def build():
            rows = datasets.Dataset.from_dict({"i": range(4 if rank else 9)}).to_iterable_dataset()
            loader = shimkit.lockstep(kind(rows))
            return loader, rows if kind is DataLoader else loader

        (first, saved), (second, loaded) = build(), build()
        next(iter(first))
        loaded.load_state_dict(saved.state_dict())
        return [[int(batch["i"]) for batch in second] for _ in range(2)]

    assert observe(job).results == [[[1, 2, 3], [0, 1, 2, 3]]] * 2


def test_without_a_process_group_it_is_the_loader():
    loader = DataLoader(range(3))
    wrapped = shimkit.lockstep(loader)
    wrapped.epoch = 2
    assert (len(wrapped), wrapped.dataset, loader.epoch) == (3, range(3), 2)
    assert type(iter(wrapped)) is type(iter(loader))
    assert not isinstance(wrapped, DataLoader), "a library would build it anew, without the vote"
    assert shimkit.lockstep(wrapped) is wrapped
    for twin in (copy.copy(wrapped), copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        assert isinstance(twin, type(wrapped))
        assert list(map(int, twin)) == [0, 1, 2]
    assert list(shimkit.lockstep(n for n in range(2))) == [0, 1]
    assert not hasattr(wrapped, "state_dict")


def test_what_cannot_be_iterated_is_refused():
    with pytest.raises(TypeError, match="takes a loader"):
        shimkit.lockstep(None)


def test_the_manual():
    assert_examples_run("docs/empty-shards.md")
