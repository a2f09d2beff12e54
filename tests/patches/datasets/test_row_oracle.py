"""Seeded pipelines on 1 to 3 ranks and 0 to 3 workers. The oracle is in support/row_oracle.py."""

import functools
import itertools
import random
from dataclasses import replace

import datasets
import pytest
from torch.utils.data import DataLoader

from shimkit._verify.oracles import read_with_resumes
from support.oracle import EVERYTHING, ROW_PATCHES, only, through_a_file
from support.patches import state_of, switched
from support.row_oracle import Case, cases, in_worker, new_warnings, numbers
from support.streams import RELEASE

# The catalogue's kinds, which a small random sample could miss.
KNOWN = [
    Case("generator", 6, ("split", "skip-2"), ranks=2),
    Case("arrow", 6, ("split", "skip-5"), ranks=2, workers=2),
    Case("generator", 3, ("split", "skip-2"), ranks=2, workers=3),
    Case("arrow", 1, ("split", "shuffle", "skip-5"), ranks=2, workers=1),
    Case("generator", 4, ("split", "skip-2", "shard"), ranks=2),
    Case("arrow", 2, ("split", "skip-2", "concat-arrow-2", "shuffle"), ranks=2),
    Case("generator", 2, ("split", "interleave"), ranks=2),
    Case("arrow", 2, ("split", "concat-arrow-1"), ranks=2),
    Case("generator", 2, ("split", "concat-arrow-2", "take-4"), ranks=2, workers=2),
    Case("generator", 4, ("concat-generator-1",), workers=2),
    Case("arrow", 3, ("interleave-all",), workers=3),
    Case("generator", 2, ("take-4",), workers=3),
    Case("generator", 1, ("skip-5",), workers=2),
    Case("arrow", 4, ("skip-5",)),
    Case("arrow", 2, ("shuffle", "skip-5", "torch")),
    Case("arrow", 1, ("concat-generator-1", "torch"), workers=2),
    Case("arrow", 1, ("concat-generator-1", "shuffle", "numpy"), workers=2),
    Case("generator", 2, ("shuffle", "take-4"), epoch=2),
    Case("generator", 2, ("shuffle", "map", "skip-2"), workers=2, epoch=2),
]
CASES = [*KNOWN, *cases(45)]


def readers(case):
    return list(itertools.product(case.streams, range(max(case.workers, 1))))


def read(case, reader, count=None, state=None):
    """Return up to `count` rows of one worker of one rank, and its state after them."""
    stream_id, worker = reader
    stream = case.build(*stream_id)
    with in_worker(worker, case.workers):
        if state is not None:
            stream.load_state_dict(state)
        rows = iter(stream)
        return numbers(itertools.islice(rows, count)), through_a_file(stream.state_dict())


@functools.cache
def unpatched_faults():
    """A `take` can hide what a `skip` has done wrong, so each pipeline is also tried without."""

    def fault(case):
        whole = replace(case, steps=tuple(step for step in case.steps if "take" not in step))
        return case.fault() or (whole.fault() if whole != case else "")

    with switched(off=["all"]):
        return {case: fault(case) for case in CASES}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_row_once(case):
    assert case.fault() == ""


def test_a_pipeline_that_was_right_keeps_its_rows_and_their_order():
    faults = unpatched_faults()
    with switched(off=["all"]):
        right = {case: case.read() for case in CASES if not faults[case]}
    assert len(right) > len(CASES) / 4
    assert [str(case) for case, rows in right.items() if case.read() != rows] == []


@pytest.mark.skipif(RELEASE.release < (5, 1), reason="needs the code that upstream has mended")
def test_on_a_build_of_unknown_version_the_patches_are_harmless(monkeypatch):
    expected = [case.read() for case in KNOWN]
    ours = [each for each in ROW_PATCHES if each != "datasets-node-split"]
    with only([]), monkeypatch.context() as changes:
        changes.setattr(datasets, "__version__", "main")
        with only(ours):
            assert {state_of(each) for each in ours} == {"applied"}
            assert [case.read() for case in KNOWN] == expected


def test_a_mended_stream_resumes_exactly():
    rng = random.Random(0)
    with only(EVERYTHING):
        for case in CASES:
            reader = rng.choice(readers(case))
            counts = rng.randint(0, 9), rng.randint(0, 4), None
            pieces = read_with_resumes(functools.partial(read, case, reader), counts)
            delivered = list(itertools.chain.from_iterable(pieces))
            assert delivered == read(case, reader)[0], f"{case}, {reader}"


def test_a_position_in_the_faulty_stream_is_never_misplaced_in_silence():
    """Without a warning, the stream must go on just as it would have, or as the mended one does."""
    rng, faults, saved = random.Random(0), unpatched_faults(), []
    without_ours = [each for each in EVERYTHING if each not in ROW_PATCHES]
    with only([*without_ours, "datasets-node-split"]):
        for case in CASES:
            reader = rng.choice(readers(case))
            if not (fault := faults[case]).startswith("raises"):
                before, state = read(case, reader, rng.randint(0, 7))
                saved.append(
                    (case, reader, fault, before, state, read(case, reader, None, state)[0])
                )
    with only(EVERYTHING):
        for case, reader, fault, before, state, as_it_was in saved:
            with new_warnings() as warned:
                after = read(case, reader, None, state)[0]
            mended = read(case, reader)[0]
            if not fault:
                assert (after, warned) == (as_it_was, []), f"{case}, {reader}"
            elif any("starts over" in message for message in warned):
                assert after == mended, f"{case}, {reader}"
            elif after != as_it_was and not warned:
                last = mended.index(before[-1]) if before else -1
                rest = mended[last + 1 :]
                assert after == rest[len(rest) - len(after) :], f"{case}, {reader}"


@pytest.mark.parametrize("case", [case for case in KNOWN if case.workers][::2], ids=str)
def test_real_workers_deliver_what_the_simulated_ones_do(case):
    loaders = [
        DataLoader(case.build(*each), None, num_workers=case.workers) for each in case.streams
    ]
    delivered = [row for loader in loaders for row in numbers(loader)]
    assert sorted(delivered) == sorted(itertools.chain.from_iterable(case.read()))
