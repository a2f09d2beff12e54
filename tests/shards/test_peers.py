"""The ranks' notes on a real `TCPStore`. The ranks are threads, and their groups only counters."""

import collections
import gc
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist

from shimkit import EmptyShardError
from shimkit._shards.board import Board, _Files
from shimkit._shards.ledger import Ledger
from shimkit._shards.message import Reporter, logged_if_strict, name_ranks
from shimkit._shards.notes import Phase, Wait
from shimkit._shards.peers import Peers

BARRIER = Wait("world", frozenset(Phase) - {Phase.BETWEEN_EPOCHS}, "barrier")


@pytest.fixture(autouse=True)
def _no_store_is_left_as_garbage():
    """A rank that a later test forks would collect it, and wait for its server's thread."""
    yield
    gc.collect()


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

    def __init__(self, rank, members):
        self.rank, self.world_size, self._members, self.issued = rank, len(members), members, 0

    def are_alive(self):
        return True

    def timeout(self):
        return None

    def counts(self):
        return {self.world: self.issued}

    def members(self):
        return {self.world: self._members}


class Rank(Ledger):
    is_paused = False  # These ranks share a process.

    def __init__(self, store, rank, members, run):
        reporter = Reporter("test-guard", "test", (rank, len(members)))
        super().__init__(reporter, OneGroup(rank, members), run)
        self.peers = Peers(self, self.groups, Board(store))
        self.peers.post()

    def begin_step(self):
        self.enter(Phase.STEP, self.progress._replace(batches=self.progress.batches + 1))
        self.groups.issued += 1

    def train(self, steps):
        for _ in range(steps):
            self.begin_step()
            self.enter(Phase.FETCH, self.progress._replace(step=self.progress.step + 1))

    def run_out(self):
        self.enter(Phase.BETWEEN_EPOCHS, self.progress.after_pass(self.progress.step))
        self.update(ran_out=True)
        self.peers.post()

    def stall_in_next_step(self):
        self.begin_step()
        self.peers.post()


def ranks_on(store, world_size, run=1):
    members = list(range(world_size))
    return [Rank(store, rank, members, run) for rank in members]


def at_a_barrier(ranks):
    """Return each rank's error. All have arrived before any looks, so that no rank polls twice."""
    arrived, gone_on = threading.Barrier(len(ranks)), threading.Event()

    def wait(rank):
        post = rank.peers.post

        def post_and_let_the_others_arrive():
            rank.peers.post = post
            post()
            arrived.wait()
            if rank is not ranks[0]:
                gone_on.wait()

        rank.peers.post = post_and_let_the_others_arrive
        try:
            rank.peers.wait(BARRIER)
        except EmptyShardError as error:
            return str(error)
        finally:
            gone_on.set()
        rank.groups.issued += 1
        return None

    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(wait, ranks))


@pytest.mark.parametrize("world_size", [10, 1000])
def test_an_epoch_takes_a_few_keys_a_rank_and_leaves_one(world_size):
    store = CountingStore()
    keys_at_first = store.store.num_keys()
    for run in (1, 2) if world_size == 10 else (1,):
        ranks = ranks_on(store, world_size, run)
        store.keys_touched.clear()
        for rank in ranks:
            rank.train(20)
        assert not store.keys_touched, "a step must not touch the store"
        for rank in ranks:
            rank.run_out()
            rank.peers.read()
        assert at_a_barrier(ranks) == [None] * world_size
        # Three notes written, and two reads by the first rank and two of it.
        assert store.keys_touched.total() == 3 * world_size + 4 * (world_size - 1)
        assert store.store.num_keys() == keys_at_first + world_size


@pytest.mark.parametrize("long_rank", [0, 500])
def test_naming_999_short_ranks_is_linear_too(long_rank):
    store = CountingStore()
    ranks = ranks_on(store, 1000)
    for rank in ranks:
        rank.train(6)
    ranks.pop(long_rank).stall_in_next_step()
    for rank in ranks:
        rank.run_out()
    store.keys_touched.clear()
    errors = at_a_barrier(ranks)
    assert all(f"Rank {long_rank} still has data" in error for error in errors)
    assert store.keys_touched.total() < 25 * 1000
    if long_rank:
        assert "ranks 0-499, 501-999: at step 6; last ran out at step 6" in errors[0]


def test_a_peer_that_went_on_first_has_arrived_though_its_count_is_behind():
    """Rank 0 has made some `recv` calls, and counts the step that is its epoch's last already."""
    first, second = ranks = ranks_on(CountingStore(), 2)
    for rank in ranks:
        rank.begin_step()
    first.groups.issued += 4
    first.update(first.progress.after_pass(1))
    first.peers.post()
    assert [note.rank for note in second.peers.wait(BARRIER._replace(stranded_in=()))] == [0]
    assert [note.rank for note in first.peers.wait(BARRIER._replace(stranded_in=()))] == [1]


def test_a_note_from_another_run_has_no_say():
    store = CountingStore()
    _, stranded = ranks_on(store, 2)
    stranded.stall_in_next_step()
    second = Rank(store, 0, [0, 1], run=2)
    second.run_out()
    assert at_a_barrier([second]) == [None]


def test_a_note_from_before_a_restart_is_not_read():
    store = CountingStore()
    with mock.patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT="0"):
        ranks_on(store, 2)
        assert list(Board(store).read([0, 1])) == [0, 1]
    with mock.patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT="1"):
        assert Board(store).read([0, 1]) == {}


def test_a_store_that_has_gone_is_tried_once():
    store = CountingStore()
    rank, _ = ranks_on(store, 2)
    store.store = mock.Mock(**{"set.side_effect": dist.DistNetworkError("Broken pipe")})
    rank.run_out()
    assert at_a_barrier([rank]) == [None]
    assert len(store.store.method_calls) == 1


def test_a_worker_that_is_forked_during_a_post_does_not_keep_the_notes_lock():
    files = _Files("store.", 0)
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[30])
    with files._open("note", os.O_CREAT):
        worker.start()
    files.set("note", "the next")
    assert worker.is_alive()
    worker.kill()
    assert files.compare_set("note", "", " ") == b"the next"


def test_strict_mode_logs_a_hang_once_however_often_the_watchdog_looks(monkeypatch, caplog):
    monkeypatch.setenv("SHIMKIT_STRICT", "1")
    reporter = Reporter("some-guard", "A stuck job", (0, 2))
    for step in range(3):
        with logged_if_strict():
            reporter.warn(0, f"Its peer is at step {step}.")
    (logged,) = caplog.messages
    assert "SHIMKIT_DISABLE=some-guard" in logged


def test_ranks_are_named_by_ranges():
    assert name_ranks([2]) == "rank 2"
    assert name_ranks([7, 0, 1, 2]) == "ranks 0-2, 7"
    assert name_ranks(range(0, 100, 2)).endswith("12, 14, ... (50 in all)")
