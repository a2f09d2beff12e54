import itertools

import pytest
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import shimkit
from support import streams
from support.oracle import Pipeline, plain
from support.patches import switched

EPOCH_0, EPOCH_1, EPOCH_2 = (Pipeline(epoch=epoch) for epoch in range(3))


def test_going_back_to_an_earlier_epoch_than_the_states_warns():
    stream = EPOCH_0.build()
    stream.load_state_dict(EPOCH_1.read(5)[1])
    stream.set_epoch(0)
    with pytest.warns(shimkit.ShimkitWarning, match="loop over the epochs at 1"):
        assert list(stream) == EPOCH_0.reference()
    stream.set_epoch(1)
    assert list(stream) == EPOCH_1.reference()[5:]


def test_moving_on_to_the_next_epoch_is_silent():
    assert EPOCH_2.read(None, EPOCH_1.read()[1])[0] == EPOCH_2.reference()


@pytest.mark.parametrize("cut", [0, 1, 5])
@pytest.mark.parametrize("consumer", ["direct", "loader", "loader-2"])
def test_resume_epoch_takes_the_epoch_from_the_state(consumer, cut):
    saving, resuming = Pipeline(consumer=consumer, epoch=2), Pipeline(consumer=consumer)
    taken, state = saving.read(cut)
    assert taken + resuming.read(None, state)[0] == saving.reference()


def test_resume_epoch_saves_the_epoch_before_any_pass():
    assert EPOCH_0.read(None, EPOCH_2.build().state_dict())[0] == EPOCH_2.reference()


@pytest.mark.parametrize("workers", [0, 2])
def test_resume_once_makes_the_next_pass_whole(workers):
    def build():
        stream = EPOCH_0.build()
        return StatefulDataLoader(stream, num_workers=workers, persistent_workers=workers > 0)

    first, resumed = build(), build()
    whole = plain(list(first))
    at_end = first.state_dict()
    before = plain(list(itertools.islice(first, 5)))
    resumed.load_state_dict(first.state_dict())
    assert before + plain(list(resumed)) == whole
    assert plain(list(resumed)) == whole
    resumed = build()
    resumed.load_state_dict(at_end)
    assert plain(list(resumed)) == whole


@pytest.mark.parametrize("peek", [0, 1, 7])
@pytest.mark.parametrize("consumer", ["direct", "iter", "loader"])
def test_a_peek_does_not_use_the_state_up(consumer, peek):
    pipeline = Pipeline(steps=("shuffle",), consumer=consumer, rows=61)
    stream, whole = pipeline.build(), pipeline.reference()
    stream.load_state_dict(pipeline.read(5)[1])
    list(itertools.islice(pipeline.iterate(stream), peek))
    assert plain(list(pipeline.iterate(stream))) == whole[5:]
    assert plain(list(pipeline.iterate(stream))) == whole


@pytest.mark.parametrize("cut", [5, None])
def test_setting_the_states_epoch_again_goes_back_to_the_state(cut):
    """A job may count the rows that are left, or peek at the end of an epoch, before its loop."""
    (before, state), stream = EPOCH_1.read(cut), EPOCH_1.build()
    stream.load_state_dict(state)
    left = list(stream)
    stream.set_epoch(1)
    assert before + list(stream) == before + left == EPOCH_1.reference()
    assert list(stream) == EPOCH_1.reference()
    stream.set_epoch(2)
    stream.set_epoch(1)
    assert list(stream) == EPOCH_1.reference()


def test_a_state_loaded_during_a_resumed_pass_outlasts_it():
    stream = EPOCH_0.build()
    stream.load_state_dict(EPOCH_0.read(5)[1])
    rows = iter(stream)
    next(rows)
    stream.load_state_dict(EPOCH_0.read(9)[1])
    list(rows)
    assert list(stream) == EPOCH_0.reference()[9:]


def test_the_next_pass_of_a_plain_loader_with_one_worker_is_whole():
    loader = DataLoader(EPOCH_0.build(), batch_size=None, num_workers=1)
    loader.dataset.load_state_dict(EPOCH_0.read(5)[1])
    assert [list(loader), list(loader)] == [EPOCH_0.reference()[5:], EPOCH_0.reference()]


def test_a_save_early_in_a_second_pass_of_persistent_workers():
    def build():
        return StatefulDataLoader(EPOCH_0.build(), num_workers=2, persistent_workers=True)

    first, resumed = build(), build()
    whole = plain(list(first))
    before = plain([next(iter(first))])
    resumed.load_state_dict(first.state_dict())
    assert before + plain(list(resumed)) == whole


def test_an_unread_iterator_disturbs_neither_a_running_pass_nor_its_state():
    pipeline = Pipeline(steps=("map",))
    stream = pipeline.build()
    rows = iter(stream)
    before = list(itertools.islice(rows, 5))
    unread = iter(stream)
    stream.state_dict()
    del unread
    state = stream.state_dict()
    assert before + list(rows) == before + pipeline.read(None, state)[0] == pipeline.reference()


def dead_checkpoint(pipeline):
    """Return the batches delivered, and a state that counts them but holds position zero."""
    with switched(off=["all"]):
        # On 5.0.0 any save after a resume is dead; elsewhere, one made before the first batch.
        first, state = pipeline.read(3)
        second, dead = pipeline.read(2 if str(streams.RELEASE) == "5.0.0" else 0, state)
    return first + second, dead


@pytest.mark.parametrize("consumer", ["loader", "loader-2"])
def test_a_dead_checkpoint_is_revived_and_the_next_one_is_sound(consumer, caplog):
    pipeline = Pipeline(consumer=consumer)
    before, dead = dead_checkpoint(pipeline)
    taken, state = pipeline.read(2, dead)
    assert before + taken + pipeline.read(None, state)[0] == pipeline.reference()
    assert caplog.text.count(f"its {len(before)} batches are read again") == 1


def test_a_dead_checkpoint_counts_in_its_own_epoch_only():
    first, second, third = (Pipeline(consumer="loader", epoch=epoch) for epoch in range(3))
    stream = second.build()
    before = plain(list(itertools.islice(stream, 4)))
    dead = stream.state_dict() | {"dataset_state": second.build().dataset.state_dict()}
    assert before + first.read(None, dead)[0] == second.reference()
    assert third.read(None, dead)[0] == third.reference()


@pytest.mark.parametrize("drop", [False, True])
@pytest.mark.parametrize("layout", [None, "arrow", "numpy"])
def test_the_node_split_deals_rows_in_turn_in_full_batches(layout, drop):
    for rank in range(3):
        stream = split_dataset_by_node(streams.source("parquet", 23, 2), rank, 3)
        batches = stream.with_format(layout).iter(batch_size=4, drop_last_batch=drop)
        share = list(range(rank, 23, 3))
        expected = [each for each in (share[:4], share[4:]) if len(each) == 4 or not drop]
        assert [plain(batch)["i"] for batch in batches] == expected


def assert_resumes(pipeline, stream, before):
    assert before + pipeline.read(None, stream.state_dict())[0] == pipeline.reference()


def test_a_running_pass_outranks_an_iterator_waiting_behind_it():
    stream = EPOCH_0.build()
    rows = itertools.chain(iter(stream), iter(stream))
    assert_resumes(EPOCH_0, stream, list(itertools.islice(rows, 10)))


def test_a_pass_that_goes_on_after_a_load_is_still_followed():
    stream = EPOCH_0.build()
    rows = iter(stream)
    before = list(itertools.islice(rows, 2))
    stream.load_state_dict(stream.state_dict())
    assert_resumes(EPOCH_0, stream, before + list(itertools.islice(rows, 8)))


@pytest.mark.parametrize("steps", [(), ("map",), ("shuffle", "filter")], ids=str)
@pytest.mark.parametrize("source", ["generator", "parquet"])
def test_validating_on_a_sibling_stream_in_mid_pass(source, steps):
    whole = Pipeline(source, steps, rows=61).build()
    training, validation = whole.skip(7), whole.take(7)
    rows = iter(training)
    before = list(itertools.islice(rows, 5))
    list(validation)
    before += itertools.islice(rows, 22)
    assert_resumes(Pipeline(source, (*steps, "skip"), rows=61), training, before)


class Wrapper(IterableDataset):
    def __init__(self):
        self.stream = EPOCH_0.build()

    def __iter__(self):
        yield from self.stream

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


def test_a_worker_does_not_save_what_its_parent_peeked_at():
    first, resumed = (StatefulDataLoader(Wrapper(), num_workers=2) for _ in range(2))
    list(itertools.islice(first.dataset, 3))
    before = [next(iter(first))]
    resumed.load_state_dict(first.state_dict())
    assert sorted(int(batch["i"]) for batch in [*before, *resumed]) == list(range(24))


def test_a_save_early_in_a_second_pass_through_a_wrapper():
    first, resumed = (
        StatefulDataLoader(Wrapper(), num_workers=2, persistent_workers=True) for _ in range(2)
    )
    whole = plain(list(first))
    before = plain([next(iter(first))])
    resumed.load_state_dict(first.state_dict())
    assert before + plain(list(resumed)) == whole
