"""Tests of a guard on a bare loader. accelerate and Fabric each run them with their own `Loop`."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shimkit
from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._shards.empty_shard import SPIN_PASSES
from support import shards
from support.shards import assert_reported, completed, row, unguarded, with_warnings


class Loop:
    """A hand-written training loop. A subclass sets `model` and `optimizer` up."""

    def prepare(self, loader):
        raise NotImplementedError

    def backward(self, loss):
        raise NotImplementedError

    def stream(self, *batches, **options):
        return self.prepare(DataLoader(shards.Passes(*batches, **options)))

    def join(self):
        return self.model.join()

    def step(self, batch):
        self.backward(self.model(batch["x"])["loss"])
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, loader, epochs=3, *, around=contextlib.nullcontext, dataset=None):
        steps = 0
        for epoch in range(epochs):
            if dataset:
                dataset.set_epoch(epoch)
            with around():
                for batch in loader:
                    self.step(batch)
                    steps += 1
        dist.barrier()
        return steps


def training(make, sizes, epochs=3):
    def job(rank):
        loop = make()
        return loop.train(loop.stream(*sizes[rank]), epochs)

    return job


class LoaderGuardTests:
    """`make` is a fixture that gives a function that builds a `Loop` inside a rank."""

    name: str

    def test_a_rank_that_is_empty_from_the_start(self, make):
        job = training(make, [(2,), (0,)])
        peer, error = completed(shards.strictly(job))
        assert peer is None
        assert str(error).startswith(f"{self.name}: empty shard on rank 1 of 2 in epoch 0.")
        assert isinstance(error, shimkit.ShimkitWarning)
        self.assert_fault(job)

    def assert_fault(self, job):
        shards.assert_stuck(unguarded(job, shards.HANG))

    def test_a_loader_that_never_trained_warns_once(self, make):
        job = with_warnings(training(make, [(0,), (0,)]))
        for rank, (steps, (warning,)) in enumerate(completed(job)):
            assert steps == 0
            assert warning.startswith(f"{self.name}: empty shard on rank {rank} of 2 in epoch 0.")

    def test_all_empty_goes_unnoticed_without_the_guard(self, make):
        job = with_warnings(training(make, [(0,), (0,)]))
        assert results_of(unguarded(job)) == [(0, []), (0, [])]

    def test_a_filtered_stream_that_is_dealt_anew(self, make):
        kept = shards.deals()["at a rollover"]
        empty, epoch = shards.first_empty(kept)

        def job(rank):
            loop, rows = make(), shards.Dealt(rank, kept)
            return loop.train(loop.prepare(DataLoader(rows)), epoch + 1, dataset=rows)

        outcome = run_ranks(job)[empty]
        assert_reported(outcome, self.name, empty, epoch)
        assert "still has data" in outcome.value
        self.assert_fault(job)

    def test_a_one_shot_stream_that_ends_early_on_one_rank(self, make):
        with shards.short_patience(0.5):
            outcome = run_ranks(training(make, [(5, 0), (2, 0)]))[1]
        assert_reported(outcome, self.name, 1, 1)

    @pytest.mark.parametrize(
        ("sizes", "steps"),
        [([(1,), (1,)], 3), ([(2, 0), (2, 0)], 2), ([(2, 0, 2), (2, 0, 2)], 4)],
        ids=["tiny", "one-shot", "all pause together"],
    )
    def test_valid_runs_complete(self, make, sizes, steps):
        assert completed(training(make, sizes)) == [steps, steps]

    def test_uneven_shards_in_different_epochs(self, make):
        def job(rank):
            return training(make, [(4,), (2,)], epochs=6 if rank else 3)(rank)

        assert completed(job) == [12, 12]

    def test_a_slow_peer_is_waited_for(self, make):
        def job(rank):
            loop = make()
            loader = loop.stream(2, 0, pause_when_empty=2 * rank)
            return loop.train(loader, epochs=2)

        with shards.short_patience(1):
            assert completed(job) == [2, 2]

    def test_a_loop_that_spins_on_a_used_up_stream_warns(self, make):
        job = with_warnings(training(make, [(2, 0), (2, 0)], SPIN_PASSES + 1))
        for _, (warning,) in completed(job):
            assert f"No rank has had a batch for {SPIN_PASSES} epochs" in warning

    @pytest.mark.parametrize("sizes", [(0,), (2, 0)], ids=["from the start", "later"])
    def test_join(self, make, sizes):
        def job(rank):
            loop = make()
            return loop.train(loop.stream(*(sizes if rank else (2,))), around=loop.join)

        assert completed(job) == [6, sum(sizes)]

    def test_the_guard_is_back_after_join(self, make):
        def job(rank):
            loop = make()
            loader = loop.stream(2, 0 if rank else 2)
            loop.train(loader, 1, around=loop.join)
            loop.train(loader, 1)

        assert_reported(run_ranks(job)[1], self.name, 1, 1)

    def test_an_evaluation_loader_in_train_mode_only_warns(self, make):
        def job(rank):
            loop = make()
            evaluation, seen = loop.stream(1, 0 if rank else 1), 0
            for batch in loop.stream(3):
                assert loop.model.training
                seen += len(list(evaluation))
                loop.step(batch)
            return seen

        (full, no_warnings), (emptied, (warning,)) = completed(with_warnings(job))
        assert (full, no_warnings, emptied) == (3, [], 1)
        assert "harmless if this loader is not for training" in warning

    def test_a_batch_of_none_is_a_batch(self, make):
        def job(rank):
            return list(make().prepare(DataLoader([1] * 4, collate_fn=lambda rows: None)))

        assert completed(job) == [[None, None]] * 2

    def test_a_stateful_loader_resumed_at_the_end_of_a_pass(self, make):
        def job(rank):
            loop = make()
            loader, stateful = loop.stateful([row(index) for index in range(4)])
            for batch in loader:
                loop.step(batch)
                state = copy.deepcopy(stateful.state_dict())
            loader, stateful = loop.stateful([row(index) for index in range(4)])
            stateful.load_state_dict(state)
            return loop.train(loader, epochs=2), shards.fingerprint(loop.model)

        shards.assert_same_when_unguarded(job)

    def test_a_healthy_run_is_bit_identical(self, make):
        def job(rank):
            loop = make()
            loader = loop.prepare(DataLoader([row(index) for index in range(8)], shuffle=True))
            loop.train(loader)
            twins = [copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))]
            rows = [torch.cat([batch["x"] for batch in twin]).tolist() for twin in twins]
            return shards.fingerprint(loop.model), rows, sorted(vars(loader))

        shards.assert_same_when_unguarded(job)
