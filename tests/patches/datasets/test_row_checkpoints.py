"""Checkpoints that were saved from a faulty stream, and from a mended one."""

import itertools

import pytest
import torch.distributed.checkpoint as dcp
from datasets import concatenate_datasets
from datasets.distributed import split_dataset_by_node
from torchdata.stateful_dataloader import StatefulDataLoader

from shimkit import ShimkitWarning
from support.oracle import EVERYTHING, ROW_PATCHES, only, through_a_file
from support.patches import state_of, switched
from support.row_oracle import Case, in_worker, new_warnings, numbers, source
from support.streams import RELEASE

FAULTY = {
    "datasets-skip-after-split": Case("generator", 6, ("split", "skip-2"), ranks=2),
    "datasets-concatenation-split": Case("arrow", 1, ("split", "concat-arrow-2"), ranks=2),
    "datasets-interleaving-split": Case("generator", 2, ("split", "interleave"), ranks=2),
    "datasets-idle-workers": Case("generator", 1, ("skip-5",), workers=2),
    "datasets-arrow-skip": Case("arrow", 4, ("skip-5",)),
}
APPLIED = pytest.mark.parametrize(
    "patch_id", [each for each in FAULTY if state_of(each) == "applied"]
)


def read(stream, count=None, state=None):
    if state:
        stream.load_state_dict(state)
    rows = iter(stream)
    return numbers(itertools.islice(rows, count)), through_a_file(stream.state_dict())


@APPLIED
def test_an_old_checkpoint_finishes_its_epoch_as_it_was_with_a_warning(patch_id):
    case = FAULTY[patch_id]
    with in_worker(0, case.workers):
        with switched(off=["all"]):
            faulty = numbers(case.build())
            first, state = read(case.build(), 1)
        with new_warnings() as warned:
            second, state = read(case.build(), 1, state)
            resumed = case.build()
            rest, _ = read(resumed, None, state)
        assert first + second + rest == faulty
        assert [patch_id in message for message in warned] == [True]
        fresh = case.build()
        for stream in (resumed, fresh):
            stream.set_epoch(1)
        assert numbers(resumed) == numbers(fresh)


@APPLIED
def test_an_old_checkpoint_from_before_the_first_row_gives_the_mended_stream(patch_id):
    case = FAULTY[patch_id]
    with switched(off=["all"]):
        state = case.build().state_dict()
    with in_worker(0, case.workers):
        assert read(case.build(), None, state)[0] == numbers(case.build())


@APPLIED
def test_a_distributed_checkpoint_keeps_the_mark(patch_id):
    case = FAULTY[patch_id]
    with in_worker(0, case.workers):
        before, state = read(case.build(), 1)
        dcp.save({"data": {"shimkit": state["shimkit"]}}, checkpoint_id="saved", no_dist=True)
        fresh = {"data": {"shimkit": case.build().state_dict()["shimkit"]}}
        dcp.load(fresh, checkpoint_id="saved", no_dist=True)
        assert before + read(case.build(), None, state | fresh["data"])[0] == numbers(case.build())


def test_a_position_in_a_stream_that_was_mended_as_it_was_built_is_refused():
    if state_of("datasets-skip-after-split") != "applied":
        pytest.skip("this release never had the fault")
    case = Case("generator", 3, ("split", "skip-2", "shard"), ranks=3)
    with switched(off=["all"]):
        _, state = read(case.build(), 5)
    with pytest.warns(ShimkitWarning, match="starts over"):
        assert read(case.build(), None, state)[0] == numbers(case.build())


@pytest.mark.parametrize(
    ("patch_id", "case", "rest"),
    [
        (
            "datasets-mixed-source-rows",
            Case("arrow", 1, ("concat-generator-1", "torch"), workers=2),
            range(3, 12),
        ),
        ("datasets-node-split", Case("arrow", 1, ("split",), ranks=2), range(1, 12, 2)),
    ],
)
def test_an_old_position_that_the_mended_stream_goes_on_from_is_reported(patch_id, case, rest):
    if state_of(patch_id) != "applied":
        pytest.skip("this release does not have the fault")
    with in_worker(0, case.workers):
        with switched(off=["all"]):
            _, state = read(case.build(), 1)
        with pytest.warns(ShimkitWarning, match=patch_id):
            assert read(case.build(), None, state)[0] == list(rest)


def test_a_skip_that_begins_after_the_checkpoint_is_mended():
    def build():
        return concatenate_datasets([source("arrow", 1).skip(1), source("arrow", 1, 12).skip(7)])

    before, state = read(build(), 4)
    assert before + read(build(), None, state)[0] == [*range(1, 12), *range(19, 24)]


@pytest.mark.skipif(not (4, 6) <= RELEASE.release < (5, 0), reason="no order to rebuild")
@pytest.mark.parametrize(("epoch", "warnings"), [(1, 0), (2, 1)])
def test_an_old_checkpoint_of_a_reseeded_shuffle_warns_from_epoch_two_on(epoch, warnings):
    case = Case("generator", 2, ("shuffle", "skip-2"), epoch=epoch)
    with switched(off=["all"]):
        _, state = read(case.build(), 3)
    with new_warnings() as warned:
        read(case.build(), None, state)
    assert len(warned) == warnings + 1
    assert sum("datasets-later-epochs" in message for message in warned) == warnings
    assert sum("in the buffer are skipped" in message for message in warned) == 1


def test_a_loader_with_real_workers_resumes_a_mended_stream():
    def loader():
        parts = [source("arrow", 2), source("generator", 2, 100)]
        mixed = concatenate_datasets([split_dataset_by_node(part, 1, 2) for part in parts])
        stream = mixed.skip(4).shuffle(seed=0, buffer_size=3).with_format("torch")
        return StatefulDataLoader(stream, batch_size=None, num_workers=3)

    with only(ROW_PATCHES):
        whole = numbers(loader())
    with only(EVERYTHING):
        first, state = read(loader(), 1)
        second, state = read(loader(), 4, state)
        assert first + second + read(loader(), None, state)[0] == whole
