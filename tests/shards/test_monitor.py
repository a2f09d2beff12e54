"""The ranks' notes on a real `TCPStore`. The ranks are threads, and their groups only counters."""

import collections
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist

from shimkit import EmptyShardError
from shimkit._shards.message import Reporter, name_ranks
from shimkit._shards.monitor import Monitor
from shimkit._shards.notes import Board, Phase


class CountingStore:
    def __init__(self):
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.keys_touched = collections.Counter()
        self._lock = threading.Lock()

    def __getattr__(self, operation):
        def counted(keys, *args):
            with self._lock:
                self.keys_touched[operation] += len(keys) if isinstance(keys, list) else 1
                return getattr(self.store, operation)(keys, *args)

        return counted


class OneGroup:
    world = "world"

    def __init__(self, store, rank, members):
        self.store, self.rank, self._members, self.issued = lambda: store, rank, members, 0

    def are_alive(self):
        return True

    def timeout(self):
        return 600

    def counts(self):
        return {self.world: self.issued}

    def members(self):
        return {self.world: self._members}


def monitors_on(store, world_size, run=1):
    members = list(range(world_size))
    monitors = [
        Monitor(Reporter("test", (rank, world_size)), OneGroup(store, rank, members), run)
        for rank in members
    ]
    for monitor in monitors:
        monitor.post()
    return monitors


def train(monitor, steps):
    for _ in range(steps):
        progress = monitor.progress
        monitor.enter(Phase.STEP, progress._replace(batches=progress.batches + 1))
        monitor.groups.issued += 1
        monitor.enter(Phase.FETCH, monitor.progress._replace(step=progress.step + 1))


def run_out(monitor):
    monitor.enter(Phase.BETWEEN_EPOCHS)
    monitor.end_pass(monitor.progress.passes, monitor.progress.step, ran_out=True, was_empty=False)


def stall_in_next_step(monitor):
    monitor.enter(Phase.STEP, monitor.progress._replace(batches=monitor.progress.batches + 1))
    monitor.groups.issued += 1
    monitor.post()


def at_a_barrier(monitors):
    """Return each rank's error. All have arrived before any looks, so that no rank polls twice."""
    arrived, gone_on = threading.Barrier(len(monitors)), threading.Event()

    def wait(monitor):
        post = monitor.post

        def post_and_let_the_others_arrive():
            monitor.post = post
            post()
            arrived.wait()
            if monitor is not monitors[0]:
                gone_on.wait()

        monitor.post = post_and_let_the_others_arrive
        try:
            monitor.check_before("barrier")
        except EmptyShardError as error:
            return str(error)
        finally:
            gone_on.set()
        monitor.groups.issued += 1
        return None

    with ThreadPoolExecutor(len(monitors)) as pool:
        return list(pool.map(wait, monitors))


@pytest.mark.parametrize("world_size", [10, 1000])
def test_an_epoch_takes_a_few_keys_a_rank_and_leaves_one(world_size):
    store = CountingStore()
    keys_at_first = store.store.num_keys()
    for run in (1, 2) if world_size == 10 else (1,):
        monitors = monitors_on(store, world_size, run)
        store.keys_touched.clear()
        for monitor in monitors:
            train(monitor, 20)
        assert not store.keys_touched, "a step must not touch the store"
        for monitor in monitors:
            run_out(monitor)
            monitor.warn_of_drift()
        assert at_a_barrier(monitors) == [None] * world_size
        # Three notes written, and two reads by the first rank and two of it.
        assert store.keys_touched.total() == 3 * world_size + 4 * (world_size - 1)
        assert store.store.num_keys() == keys_at_first + world_size


@pytest.mark.parametrize("long_rank", [0, 500])
def test_naming_999_short_ranks_is_linear_too(long_rank):
    store = CountingStore()
    monitors = monitors_on(store, 1000)
    for monitor in monitors:
        train(monitor, 6)
    stall_in_next_step(monitors.pop(long_rank))
    for monitor in monitors:
        run_out(monitor)
    store.keys_touched.clear()
    errors = at_a_barrier(monitors)
    assert all(f"Rank {long_rank} still has data" in error for error in errors)
    assert store.keys_touched.total() < 25 * 1000
    if long_rank:
        assert "ranks 0-499, 501-999: at step 6; last ran out at step 6" in errors[0]


def test_a_note_from_another_run_has_no_say():
    store = CountingStore()
    _, stranded = monitors_on(store, 2)
    stall_in_next_step(stranded)
    second = Monitor(Reporter("test", (0, 2)), OneGroup(store, 0, [0, 1]), run=2)
    run_out(second)
    assert at_a_barrier([second]) == [None]


def test_a_note_from_before_a_restart_is_not_read():
    store = CountingStore()
    with mock.patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT="0"):
        monitors_on(store, 2)
        assert list(Board(lambda: store).read([0, 1])) == [0, 1]
    with mock.patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT="1"):
        assert Board(lambda: store).read([0, 1]) == {}


def test_a_store_that_has_gone_is_tried_once():
    store = CountingStore()
    (monitor, _) = monitors_on(store, 2)
    store.store = mock.Mock(**{"set.side_effect": dist.DistNetworkError("Broken pipe")})
    run_out(monitor)
    assert at_a_barrier([monitor]) == [None]
    assert len(store.store.method_calls) == 1


def test_ranks_are_named_by_ranges():
    assert name_ranks([2]) == "rank 2"
    assert name_ranks([7, 0, 1, 2]) == "ranks 0-2, 7"
    assert name_ranks(range(0, 100, 2)).endswith("12, 14, ... (50 in all)")
