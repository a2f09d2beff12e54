"""Programs that work without shimkit, and look inside a dataset or use it in an odd way."""

import copy
import itertools
import json
import pickle
import sys

import datasets
import pytest
from datasets.fingerprint import Hasher
from datasets.iterable_dataset import _BaseExamplesIterable
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from support import streams
from support.oracle import EVERYTHING, Pipeline, only, plain
from support.processes import run

MARKED = [
    Pipeline("table", steps, shards=2)
    for steps in [(), ("map",), ("map-batched", "filter"), ("map", "shuffle")]
]


def take(rows, count):
    return [plain(row) for row in itertools.islice(rows, count)]


class EagerWrapper(IterableDataset):
    """Makes its iterator in the parent process, and reads it in a worker."""

    def __init__(self):
        self.stream = Pipeline(shards=1, rows=12).build()
        self.rows = iter(self.stream)

    def __iter__(self):
        yield from self.rows

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


def test_an_iterator_made_before_the_fork_is_followed_in_the_worker():
    first, resumed = (
        StatefulDataLoader(EagerWrapper(), None, num_workers=1, multiprocessing_context="fork")
        for _ in range(2)
    )
    take(first, 5)
    resumed.load_state_dict(first.state_dict())
    assert [row["i"] for row in resumed] == list(range(5, 12))


def test_a_worker_ignores_an_iterator_that_its_parent_keeps_open():
    pipeline = Pipeline(consumer="loader-2")
    loader = pipeline.build()
    peek = iter(loader.dataset)
    take(peek, 3)
    before = take(loader, 1)
    assert before + pipeline.read(None, loader.state_dict())[0] == pipeline.reference()


@pytest.mark.parametrize("keeps_first", [True, False])
@pytest.mark.parametrize("pipeline", MARKED[:2], ids=str)
def test_a_spare_iterator_does_not_move_the_position(pipeline, keeps_first):
    stream = pipeline.build()
    iterators = [iter(stream)]
    before = take(iterators[0], 5)
    iterators = [*iterators[:keeps_first], iter(stream)]
    assert before + pipeline.read(None, stream.state_dict())[0] == pipeline.reference()


@pytest.mark.parametrize(("consumer", "count"), [("direct", None), ("loader", None), ("loader", 2)])
def test_a_save_before_the_first_row_of_the_next_pass(consumer, count):
    pipeline = Pipeline(consumer=consumer)
    stream = pipeline.build()
    take(stream, count)
    next_pass = iter(stream)
    assert pipeline.read(None, stream.state_dict())[0] == list(next_pass) == pipeline.reference()


@pytest.mark.parametrize("count", [0, 1, 5])
@pytest.mark.parametrize("pipeline", MARKED, ids=str)
def test_the_fingerprint_is_the_unpatched_one(pipeline, count):
    def fingerprint(patch_ids):
        with only(patch_ids):
            stream = pipeline.build()
            take(stream, count)
            return Hasher.hash(stream)

    pipeline.reference()  # A first read fills caches in the table that all builds share.
    assert fingerprint(EVERYTHING) == fingerprint([])


def test_loaded_positions_that_differ_only_in_a_mark_have_different_fingerprints():
    pipeline, fingerprints = Pipeline("generator", ("shuffle",), shards=1), set()
    with only(EVERYTHING):
        for cut in (21, 22):  # The input has ended, and the buffer is draining.
            stream = pipeline.build()
            stream.load_state_dict(pipeline.read(cut)[1])
            fingerprints.add(Hasher.hash(stream))
    assert len(fingerprints) == 2


def rows_of(stream):
    yield from stream


def test_a_cache_made_from_a_stream_is_found_by_another_process(tmp_path, monkeypatch):
    for process_id in (101, 102, 103):
        with monkeypatch.context() as changes:
            changes.setattr("os.getpid", lambda number=process_id: number)
            stream = datasets.Dataset.from_dict({"i": range(9)}).to_iterable_dataset().map(dict)
            next(iter(stream))
        datasets.Dataset.from_generator(rows_of, gen_kwargs={"stream": stream}, cache_dir="cache")
    assert len(list(tmp_path.glob("cache/**/*.arrow"))) == 1


@pytest.mark.parametrize("has_step_above", [False, True])
def test_probabilities_set_in_mid_pass_take_effect(has_step_above):
    def read():
        sources = [streams.source("generator", rows, 1) for rows in (1200, 1201)]
        mixed = datasets.interleave_datasets(sources, probabilities=[1, 0], seed=0)
        rows = iter(mixed.map(dict) if has_step_above else mixed)
        take(rows, 5)
        mixed._ex_iterable.probabilities = [0, 1]
        return [row["i"] for row in take(rows, 1005)[-3:]]  # Upstream draws 1,000 at a time.

    with only([]):
        expected = read()
    assert read() == expected == [7, 8, 9]


@pytest.mark.parametrize("pipeline", MARKED, ids=str)
def test_the_private_state_is_upstreams_own(pipeline):
    def private_state(patch_ids):
        with only(patch_ids):
            stream = pipeline.build()
            rows = iter(stream)
            take(rows, 5)
            return json.dumps(stream._state_dict), copy.deepcopy(stream._state_dict)

    assert private_state(EVERYTHING) == private_state([])


UNPICKLE = """
import pickle, sys
sys.modules.update(dict.fromkeys(["shimkit", *(name for name in sys.modules if "shimkit" in name)]))
stream = pickle.load(open("stream.pickle", "rb"))
state = stream.state_dict()
print(len(list(stream)))
stream.load_state_dict(state)
print(len(list(stream)))
"""


def test_a_stream_pickled_in_mid_pass_works_where_shimkit_cannot_be_imported(tmp_path):
    def pickled(patch_ids):
        with only(patch_ids):
            table = datasets.Dataset.from_dict({"i": range(24)}).to_iterable_dataset(4)
            stream = table.map(dict).shuffle(seed=0, buffer_size=2)
            take(stream, 5)
            stream.load_state_dict(stream.state_dict())
            take(stream, 1)
            return pickle.dumps(stream)

    (tmp_path / "stream.pickle").write_bytes(pickled(EVERYTHING))
    printed = run(sys.executable, "-c", UNPICKLE, env={"SHIMKIT_DISABLE": "all"}).stdout
    after_load, after_save = map(int, printed.split())
    assert 19 >= after_load >= after_save > 0


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("count", [0, 4])
@pytest.mark.parametrize("pipeline", MARKED[1:], ids=str)
def test_a_copy_of_a_resumed_stream_saves_the_same_position(pipeline, count, duplicate):
    with only(EVERYTHING):
        stream = pipeline.build()
        stream.load_state_dict(pipeline.read(5)[1])
        take(stream, count)
        other = duplicate(stream)
        assert other.state_dict() == stream.state_dict()
        assert take(other, None) == pipeline.reference()[5:]


def test_a_mark_that_went_through_a_run_without_shimkit_is_not_trusted():
    pipeline = Pipeline("parquet", ("filter",))
    stream = pipeline.build()
    stream.load_state_dict(pipeline.read(2)[1])
    with only([]):
        stream = pickle.loads(pickle.dumps(stream))
        take(stream, 6)
        state = stream.state_dict()
        expected, _ = pipeline.read(None, state)
    assert pipeline.read(None, state)[0] == expected


class Counting(_BaseExamplesIterable):
    """A user's own source, whose state has no "type"."""

    num_shards = 1

    def _init_state_dict(self):
        self._state_dict = {"next": 0}
        return self._state_dict

    def __iter__(self):
        for number in range(self._state_dict["next"], 40):
            self._state_dict["next"] += 1
            yield number, {"i": number}

    def shuffle_data_sources(self, generator):
        return Counting()

    def shard_data_sources(self, *args, **kwargs):
        return Counting()

    sleep_on_threads_shutdown = False


@pytest.mark.parametrize("cut", [2, 9])
def test_a_shuffle_of_a_users_own_source_resumes_exactly(cut):
    def build():
        shuffled = datasets.IterableDataset(Counting()).shuffle(seed=0, buffer_size=4)
        return shuffled.map(dict, batched=True, batch_size=4)

    first, resumed, unpatched = build(), build(), build()
    with only(EVERYTHING):
        before = take(first, cut)
        state = first.state_dict()
        resumed.load_state_dict(state)
        assert before + list(resumed) == list(build())
    with only([]):
        unpatched.load_state_dict(state)
        assert 0 < len(list(unpatched)) <= 40 - cut


def test_a_worker_saved_before_its_first_batch_keeps_its_own_random_order():
    pipeline = Pipeline("generator", ("interleave-random",), "loader-2", rows=61)
    whole = pipeline.reference()
    assert pipeline.resumed([1], len(whole)) == whole
