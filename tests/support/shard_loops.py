"""Tests of a guard on a bare loader. accelerate and Fabric each run them with their own `Loop`."""

import atexit
import contextlib
import copy
import gc
import itertools
import os
import pickle
import random
import socket
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.utils.data import DataLoader

import shimkit
from shimkit._rigs.ranks import results_of
from shimkit._shards.verdict import SPIN_PASSES
from support import shards
from support.shards import assert_reported, completed, observe, row, unguarded, with_warnings


class Loop:
    """A hand-written training loop. A subclass sets `model` and `optimizer` up."""

    rows_per_batch = 1

    def prepare(self, loader):
        raise NotImplementedError

    def backward(self, loss):
        raise NotImplementedError

    def stream(self, *batches, **options):
        return self.prepare(
            DataLoader(shards.Passes(*(self.rows_per_batch * n for n in batches), **options))
        )

    @property
    def ddp(self):
        return self.model

    def join(self):
        return self.ddp.join()

    def step(self, batch):
        self.backward(self.model(batch["x"])["loss"])
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train_until(self, loader, max_steps):
        steps = 0
        while steps < max_steps:
            for batch in loader:
                self.step(batch)
                steps += 1
                if steps == max_steps:
                    break
        dist.barrier()
        return steps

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


def until_a_step(loop, rank):
    return loop.train_until(loop.stream(3, 0 if rank else 3, 3), 9)


def dealt_anew_until_a_step(loop, rank):
    rows, steps = shards.Dealt(rank, shards.deals()["at a rollover"]), 0
    loader = loop.prepare(DataLoader(rows))
    for epoch in range(99):
        rows.set_epoch(epoch)
        getattr(loader, "set_epoch", id)(epoch)
        for batch in loader:
            loop.step(batch)
            if (steps := steps + 1) == 12:
                return steps
    return steps


def agreeing_on_each_batch(loop, rank):
    loader, steps = loop.stream(*((2, 0, 2) if rank else (3,))), 0
    for _ in range(3):
        batches = iter(loader)
        while True:
            batch = next(batches, None)
            has_batch = torch.tensor(int(batch is not None))
            dist.all_reduce(has_batch, dist.ReduceOp.MIN)
            if not has_batch:
                break
            loop.step(batch)
            steps += 1
    return steps


def agreeing_after_a_send(loop, rank):
    """On Gloo, this makes the two ranks' counts of collectives differ."""
    if rank:
        loop.unanswered = [dist.irecv(torch.ones(1), 0, tag=tag) for tag in range(9)]
    return agreeing_on_each_batch(loop, rank)


def polling_a_buffer(loop, rank):
    class Buffer(torch.utils.data.IterableDataset):
        ready_at = 0

        def __iter__(self):
            if time.monotonic() >= self.ready_at:
                yield from [row(1)] * 2 * loop.rows_per_batch
                self.ready_at = self.ready_at or time.monotonic() + rank

    return loop.train_until(loop.prepare(DataLoader(Buffer())), 4)


def evaluating_on_the_training_loader(loop, rank):
    loader = loop.stream(2, 0 if rank else 2)
    steps = loop.train(loader, 1)
    dist.all_reduce(torch.tensor(len(list(loader))))
    return steps


def peeking_on_one_rank(loop, rank):
    loader = loop.stream(2, 0)
    steps = loop.train(loader, 1)
    if rank == 0:
        assert next(iter(loader), None) is None
    return steps + loop.train(loop.stream(2), 1)


def training_a_probe_first(loop, rank):
    if rank == 0:
        probe, loader = shards.Net(), loop.stream(1, 0)
        for batch in itertools.chain(loader, loader):
            loop.backward(probe(batch["x"])["loss"])
    return loop.train(loop.stream(2, 0), 2)


def with_a_slow_save(loop, rank):
    loader = loop.stream(2, 0)
    for step, batch in enumerate(loader):
        loop.step(batch)
        if step == 1 and rank == 0:
            time.sleep(0.4)
            break
    time.sleep(0 if rank else 0.4)
    return 2 + loop.train(loader, 1)


def frozen_inside_join(loop, rank):
    @contextlib.contextmanager
    def join():
        with loop.join():
            gc.freeze()
            yield

    return loop.train(loop.stream(2, 0 if rank else 2), 2, around=join) + 2 * rank


def with_local_steps(loop, rank):
    """As in local SGD: the ranks take different numbers of steps, and meet after each epoch."""
    loader = loop.stream(1 if rank else 3)
    for _ in range(2):
        for batch in loader:
            with loop.ddp.no_sync():
                loop.step(batch)
            time.sleep(0.1)
        dist.all_reduce(torch.ones(1))
    return 2


def with_asynchronous_collectives(loop, rank):
    """Rank 1 must not be held in one: rank 0 joins only once it has heard from rank 1."""
    loader, store = loop.stream(1), dist.distributed_c10d._get_default_store()
    weight = DTensor.from_local(torch.ones(1), init_device_mesh("cpu", (2,)), [Shard(0)])

    def coalesced():
        with dist._coalescing_manager(async_ops=True) as manager:
            dist.all_reduce(torch.ones(1))
        return manager

    ways = {
        "by flag": lambda: dist.all_reduce(torch.ones(1), async_op=True),
        "by the group's method": lambda: dist.group.WORLD.allreduce([torch.ones(1)]),
        "coalesced": coalesced,
        "by a DTensor": lambda: weight.redistribute(None, [Replicate()], async_op=True).to_local(),
    }
    for way, issue in ways.items():
        for batch in loader:
            loop.step(batch)
        if rank == 0:
            store.wait([way])
        work = issue()
        store.set(way, "issued")
        work.wait()
    return len(ways)


def cycling_and_gathering(loop, rank):
    """Each pass ends on one rank alone, whose next collective the peer calls in mid-pass."""
    loader = loop.stream(5 if rank else 3)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, batch in zip(range(16), batches, strict=False):
        dist.all_gather_into_tensor(torch.zeros(2), torch.ones(1))
        if step == 9:
            dist.barrier()  # Of a kind that the loop has never called.
        loop.step(batch)
    return 16


def gathering_ever_new_sizes(loop, rank):
    loader = loop.stream(45 if rank else 40)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, batch in zip(range(1, 48), batches, strict=False):
        dist.all_gather_into_tensor(torch.zeros(2 * step), torch.ones(step))
        loop.step(batch)
    return 47


def sampling_on_one_rank(loop, rank):
    few = loop.stream(2)
    for batch in loop.stream(6):
        if rank == 0:
            assert len(list(few)) == 2
        dist.all_reduce(torch.ones(1))
        loop.step(batch)
    return 6


def breaking_with_a_batch_in_hand(loop, rank):
    """Rank 0 keeps its iterator, so its pass never ends."""
    loop.kept = iter(loop.stream(2 if rank else 4))
    for step, batch in enumerate(loop.kept):
        if step == 2:
            break
        loop.step(batch)
    dist.barrier()
    return 2


def collecting(loop, rank):
    few = loop.stream(1)
    for _ in range(2):
        for batch in loop.stream(3):
            shards.collect_on_rank_0()
            if rank != 1:
                list(few)
            dist.all_reduce(torch.ones(1))
            loop.step(batch)
        dist.barrier()
    return 6


def abandoning_passes_to_the_collector(loop, rank):
    """It ends them wherever it happens to run, also while the guard is posting a note."""
    loader = loop.stream(1)
    gc.freeze()
    for threshold in range(5, 105):
        gc.set_threshold(threshold, 1, 1)
        garbage = [iter(loader)]
        garbage += [garbage, next(garbage[0])]
        del garbage
        list(loader)
    return loop.train(loader, 1)


def with_a_group_of_its_own_class(loop, rank):
    class Group(dist.ProcessGroup):
        def allreduce(self, *args, **kwargs):
            return super().allreduce(*args, **kwargs)

    group, cpu, gloo = Group(rank, 2), torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO
    group._register_backend(cpu, gloo, dist.new_group()._get_backend(cpu))
    group._set_default_backend(gloo)
    steps = torch.tensor([loop.train(loop.stream(2), 1)])
    group.allreduce([steps]).wait()
    group.broadcast([steps]).wait()
    return steps.item()


# Each job, its number of steps, and the most warnings that it may get.
VALID = {
    until_a_step: (9, 2),
    abandoning_passes_to_the_collector: (1, 0),
    with_a_group_of_its_own_class: (4, 0),
    dealt_anew_until_a_step: (12, 2),
    cycling_and_gathering: (16, 2),
    gathering_ever_new_sizes: (47, 2),
    sampling_on_one_rank: (6, 0),
    breaking_with_a_batch_in_hand: (2, 0),
    agreeing_on_each_batch: (4, 2),
    agreeing_after_a_send: (4, 2),
    polling_a_buffer: (4, 3),
    evaluating_on_the_training_loader: (2, 0),
    peeking_on_one_rank: (4, 2),
    training_a_probe_first: (2, 0),
    with_a_slow_save: (2, 0),
    frozen_inside_join: (4, 0),
    with_local_steps: (2, 0),
    with_asynchronous_collectives: (4, 0),
}


def zipped(loop, rank):
    first, second = loop.stream(2, 0 if rank else 2), loop.stream(2)
    for _ in range(2):
        for batch, _ in zip(first, second, strict=False):
            loop.step(batch)
    dist.barrier()


def with_a_new_loader_each_epoch(loop, rank):
    for size in (2, 0 if rank else 2):
        loop.train(loop.stream(size), 1)


def in_the_first_epoch(loop, rank):
    loop.train(loop.stream(0 if rank else 2), 1)


def after_a_join_that_is_kept(loop, rank):
    loader, kept = loop.stream(2, 0 if rank else 2), loop.join()
    loop.train(loader, 1, around=lambda: kept)
    loop.train(loader, 1)


def while_a_thread_opens_a_loader(loop, rank):
    slow = loop.stream(0, pause_when_empty=600)
    threading.Thread(target=list, args=[slow], daemon=True).start()
    loop.train(loop.stream(2, 0 if rank else 2), 2)


def buffered_model():
    model = shards.Net()
    model.register_buffer("count", torch.zeros(1))
    return torch.nn.parallel.DistributedDataParallel(model)


def with_a_buffer(loop, rank):
    """DDP broadcasts it in the forward pass, so the peer never reaches its backward pass."""
    loop.model = buffered_model()
    loop.train(loop.stream(2, 0 if rank else 2), 2)


EMPTY = [
    with_a_buffer,
    zipped,
    with_a_new_loader_each_epoch,
    in_the_first_epoch,
    after_a_join_that_is_kept,
    while_a_thread_opens_a_loader,
]


def random_loop(make, seed, *, may_join=True):
    """Return a job with random batch counts, in a loop of a random shape."""
    generator = random.Random(seed)
    sizes = shards.random_passes(generator)
    max_steps, meets, joins = (generator.random() < chance for chance in (0.5, 0.3, 0.15))
    joins &= may_join
    reduces_loss = generator.random() < 0.3 and not joins

    def job(rank):
        loop, steps = make(), 0
        loader = loop.stream(*sizes[rank])
        for _ in range(99 if max_steps and not joins else 3):
            with loop.join() if joins else contextlib.nullcontext():
                for batch in loader:
                    if reduces_loss:
                        dist.all_reduce(torch.ones(1))
                    loop.step(batch)
                    steps += 1
                    if max_steps and not joins and steps == 8:
                        return steps
            if meets:
                dist.barrier()
        return steps

    return job


def random_valid_loop(make, seed, ranks):
    """Return a job whose ranks all call the same collectives, while their passes end anywhere."""
    generator = random.Random(seed)
    lengths = [generator.choice([1, 2, 3, 5]) for _ in range(ranks)]
    has_buffer, has_own_backward = generator.random() < 0.4, generator.random() < 0.25

    def job(rank):
        loop, ends, kept = make(), dist.new_group([0, ranks - 1]), []
        if has_buffer:
            loop.model = buffered_model()
        if has_own_backward:
            loop.backward = torch.Tensor.backward
        actions = [
            lambda _: dist.barrier(),
            lambda _: dist.all_gather_object([None] * ranks, "x" * rank),
            lambda _: rank in (0, ranks - 1) and dist.all_reduce(torch.ones(1), group=ends),
            lambda _: shards.collect_on_rank_0(),
            lambda _: list(loop.stream(1 + rank)),
            lambda n: dist.all_gather_into_tensor(
                torch.zeros(ranks * n + ranks), torch.ones(n + 1)
            ),
            lambda one: (
                (work := dist.all_reduce(torch.ones(1), async_op=rank == one)) and work.wait()
            ),
            lambda one: rank == one and list(loop.stream(2)),
            lambda one: rank == one and next(iter(loop.stream(2))),
            lambda one: rank == one and (kept.append(iter(loop.stream(5))) or next(kept[-1])),
        ]
        actions = generator.sample(actions, generator.randint(3, 8))
        batches = itertools.chain.from_iterable(itertools.repeat(loop.stream(lengths[rank])))
        for batch in itertools.islice(batches, 24):
            for action in generator.choices(actions, k=2):
                action(generator.randrange(ranks))
            loop.step(batch)
            generator.choice(actions)(generator.randrange(ranks))
        dist.barrier()
        return "finished"

    return job


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def rendezvous_over_tcp(port, rank):
    dist.destroy_process_group()
    store = dist.TCPStore("127.0.0.1", port, 2, rank == 0)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    return store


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
        shards.assert_stuck(unguarded(job))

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

        outcome = observe(job).outcomes[empty]
        assert_reported(outcome, self.name, empty, epoch)
        assert "still has data" in outcome.value
        self.assert_fault(job)

    def test_a_one_shot_stream_that_ends_early_on_one_rank(self, make):
        outcome = observe(training(make, [(5, 0), (2, 0)])).outcomes[1]
        assert_reported(outcome, self.name, 1, 1)
        assert "shimkit.lockstep" in outcome.value

    @pytest.mark.parametrize("job", VALID)
    def test_a_valid_job_finishes_and_waits_for_no_timer(self, make, job):
        steps, most_warnings = VALID[job]
        with shards.fast_clock() if job is with_a_slow_save else shards.without_timers():
            seen = observe(lambda rank: job(make(), rank))
        assert seen.results == [steps, steps]
        assert len(seen.warnings) <= most_warnings, seen.warnings

    def test_send_and_recv_make_no_rank_wait(self, make):
        with shards.without_timers():
            seen = observe(lambda rank: collecting(make(), rank), 3)
        assert (seen.results, seen.warnings) == ([6] * 3, [])

    def test_no_stack_is_sampled(self, make):
        """`sys._current_frames` can deadlock Python 3.11.0 to 3.11.8."""

        def job(rank):
            events = set()
            sys.addaudithook(lambda event, _: events.add(event))
            loop = make()
            loop.train(loop.stream(2, 0, pause_when_empty=0.4 * rank), 2)
            return "sys._current_frames" in events

        assert completed(job) == [False, False]

    def test_an_exit_in_mid_pass_leaves_no_thread_and_waits_for_no_timer(self, make):
        port = free_port()

        def job(rank):
            atexit._clear()  # Those of pytest's process.
            store, loop = rendezvous_over_tcp(port, rank), make()
            endless = iter(loop.stream(9))
            loop.step(next(endless))
            list(loop.stream(1))
            with mock.patch("shimkit._shards.loop_monitor._EXIT_PATIENCE", 3600):
                atexit._run_exitfuncs()
            threads = [thread.name for thread in threading.enumerate()]
            dist.barrier()  # The store's host stays.
            return "shimkit" in threads, store.port

        assert observe(job).results == [(False, port)] * 2

    def test_a_thread_may_wait_on_the_store(self, make):
        port = free_port()

        def job(rank):
            store = rendezvous_over_tcp(port, rank)
            threading.Thread(target=store.wait, args=[["stop"]], daemon=True).start()
            time.sleep(0.2)
            loop = make()
            loop.train(loop.stream(2), 2)
            try:
                loop.train(loop.stream(3 - rank), 1)
            except shimkit.EmptyShardError:
                return "named"

        assert observe(job).outcomes[1].value == "named"

    def test_epochs_do_not_grow_a_file_rendezvous(self, make):
        def job(rank):
            store = dist.distributed_c10d._get_default_store()
            while isinstance(store, dist.PrefixStore):
                store = store.underlying_store
            path, loop, sizes = Path(store.path), make(), []
            loader = loop.stream(1)
            for epochs in (10, 100):
                loop.train(loader, epochs)
                files = [path, *path.parent.glob(f"{path.name}.*")]
                sizes.append([file.stat().st_size for file in files])
            return sizes

        for (store_before, *_), (store_after, *notes) in completed(job):
            assert store_after == store_before
            assert len(notes) == 2
            assert max(notes) < 2000

    def test_switching_off_leaves_no_thread_and_no_wrapper(self, make):
        def job(rank):
            owners = (dist, dist.ProcessGroup, Join)
            shimkit.disable("all")
            before = [dict(vars(owner)) for owner in owners]
            shimkit.enable("*-empty-shard")
            loop = make()
            batches = iter(loop.stream(2))
            loop.step(next(batches))
            assert "shimkit" in [thread.name for thread in threading.enumerate()]
            shimkit.disable("all")
            loop.train(batches, 1)
            assert "shimkit" not in [thread.name for thread in threading.enumerate()]
            return [
                name
                for owner, values in zip(owners, before, strict=True)
                for name, value in values.items()
                if vars(owner)[name] is not value
            ]

        assert completed(job) == [[], []]

    def test_a_hang_after_a_routine_collective_is_named(self, make):
        def job(rank):
            loop = make()
            for batch in loop.stream(4 if rank else 6):
                dist.all_reduce(torch.ones(1))
                loop.step(batch)
            dist.all_reduce(torch.ones(1))  # It meets the one of rank 0's next step.
            dist.barrier()

        assert_reported(observe(job).outcomes[1], self.name, 1, 0, "uneven")

    def test_a_device_backends_gather_is_checked(self, make):
        def job(rank):
            loop = make()
            for batch in loop.stream(3 - rank):
                loop.step(batch)
            dist.all_gather_into_tensor(torch.zeros(2), torch.ones(1))

        assert_reported(observe(job, backend="cpu:gloo").outcomes[1], self.name, 1, 0, "uneven")

    @pytest.mark.parametrize("job", EMPTY)
    def test_an_empty_shard_raises_at_the_next_collective(self, make, job):
        outcome = observe(lambda rank: job(make(), rank)).outcomes[1]
        assert outcome.error == "EmptyShardError", outcome
        assert outcome.value.startswith(f"{self.name}: empty shard on rank 1 of 2")

    @pytest.mark.parametrize("short", [0, 2])
    def test_an_uneven_shard_raises_at_the_next_collective(self, make, short):
        job = training(make, [(2,) if rank == short else (4,) for rank in range(3)], epochs=1)
        outcome = observe(job, 3).outcomes[short]
        assert_reported(outcome, self.name, short, 0, "uneven", ranks=3)
        assert f"rank {short}: at step 2; last ran out at step 2, in epoch 0" in outcome.value
        assert "shimkit.lockstep(loader)" in outcome.value
        shards.assert_stuck(unguarded(job, ranks=3))

    @pytest.mark.parametrize("then", ["exits", "waits by other means"])
    def test_an_uneven_shard_that_meets_no_collective_warns(self, make, then):
        def job(rank):
            loop = make()
            for batch in loop.stream(2 if rank else 4):
                loop.step(batch)
            time.sleep(0 if then == "exits" else 600)

        (warning,) = observe(job, until_warned=True).warnings
        assert warning.startswith(f"{self.name}: uneven shard on rank 1 of 2 in epoch 0.")

    def test_a_loop_with_its_own_backward_warns(self, make):
        def job(rank):
            loop = make()
            for batch in loop.stream(2 if rank else 4):
                loop.ddp(batch["x"])["loss"].backward()
            dist.barrier()

        (warning,) = observe(job, until_warned=True).warnings
        assert "uneven shard on rank 1 of 2" in warning
        assert "another collective than this barrier" in warning

    def test_a_peer_that_has_died_is_left_to_the_collective(self, make):
        def job(rank):
            loop = make()
            for batch in loop.stream(1):
                loop.step(batch)
                if rank:
                    os._exit(1)
            dist.barrier()

        with shards.fast_clock(10):
            assert "gloo" in observe(job).outcomes[0].value.lower()

    def test_ranks_in_separate_groups_need_not_be_even(self, make):
        def job(rank):
            loop, groups = make(), [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
            model = torch.nn.parallel.DistributedDataParallel(
                shards.Net(), process_group=groups[rank // 2]
            )
            for batch in loop.stream(3 if rank < 2 else 1):
                time.sleep(0.15)
                loop.backward(model(batch["x"])["loss"])
            dist.barrier()

        assert observe(job, 4).results == [None] * 4

    @pytest.mark.parametrize("seed", range(8))
    def test_random_loops_follow_the_rule(self, make, seed):
        shards.assert_follows_the_rule(random_loop(make, seed), must_raise=False)

    @pytest.mark.parametrize("seed", range(int(os.environ.get("GUARD_SEEDS", "2"))))
    def test_random_valid_loops_wait_for_no_timer(self, make, seed):
        with shards.without_timers():
            assert observe(random_valid_loop(make, seed, 3), 3).results == ["finished"] * 3

    def test_lockstep_finishes_uneven_shards(self, make):
        def job(rank):
            loop = make()
            loader = shimkit.lockstep(loop.stream(*[(4,), (4, 0, 4), (2,)][rank]))
            return [loop.train(loader, 1) for _ in range(3)]

        seen = observe(job, 3)
        assert seen.results == [[2, 0, 2]] * 3
        (warning,) = seen.warnings
        assert "rank 2 ran out after 2 batches" in warning
        assert "unread on ranks 0-1" in warning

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

        seen = observe(job)
        assert seen.results == [12, 12]
        assert seen.warnings[0].startswith(f"{self.name}: uneven shard on rank 1 of 2")
        assert "different epochs" in seen.warnings[0]
        errors = [error for error in completed(shards.strictly(job)) if error]
        assert "different epochs" in str(errors[0])

    def test_a_slow_peer_is_waited_for(self, make):
        def job(rank):
            loop = make()
            loader = loop.stream(2, 0, pause_when_empty=rank / 2)
            return loop.train(loader, epochs=2)

        with shards.fast_clock():
            assert completed(job) == [2, 2]

    def test_a_loop_that_spins_on_a_used_up_stream_warns(self, make):
        job = with_warnings(training(make, [(2, 0), (2, 0)], SPIN_PASSES + 1))
        for _, (warning,) in completed(job):
            assert f"It has had no batch for {SPIN_PASSES} epochs" in warning

    @pytest.mark.parametrize("sizes", [(0,), (2, 0)], ids=["from the start", "later"])
    def test_join(self, make, sizes):
        def job(rank):
            loop = make()
            return loop.train(loop.stream(*(sizes if rank else (2,))), around=loop.join)

        assert completed(job) == [6, sum(sizes)]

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
