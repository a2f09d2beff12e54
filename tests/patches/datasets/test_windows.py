import datasets.iterable_dataset
import pytest

from support.oracle import EVERYTHING
from support.patches import PATCHES, assert_stays_out, assert_three_ways, check_verdicts, switched
from support.streams import RELEASE

RESUME_PATCHES = [each for each in EVERYTHING if PATCHES[each].topic != "rows"]
ALWAYS = ((0,), (99,))
AFFECTED = {  # From, and up to but not including.
    "datasets-async-map-resume": ((0,), (5, 1, 0)),
    "datasets-column-batch-resume": ((5, 0, 0), (99,)),
    "datasets-filter-resume": ((0,), (5, 0, 1)),
    "datasets-map-resume": ((0,), (4, 8, 5)),
    "datasets-mixed-source-resume": ((4, 8, 3), (99,)),
    "datasets-rebatch-resume": ((0,), (5, 1, 0)),
    "datasets-state-relink": ((5, 0, 0), (5, 0, 1)),
    "datasets-worker-resume": ((4, 6, 0), (99,)),
}


def is_affected(patch_id):
    first, fixed = AFFECTED.get(patch_id, ALWAYS)
    return first <= RELEASE.release < fixed


@pytest.mark.parametrize("patch_id", RESUME_PATCHES)
def test_three_ways(patch_id):
    if patch_id == "datasets-column-batch-resume" and not is_affected(patch_id):
        assert_stays_out(patch_id, "not-affected")
    else:
        assert_three_ways(patch_id, affected=is_affected(patch_id))


@pytest.mark.parametrize("patch_id", [each for each in RESUME_PATCHES if PATCHES[each].probe])
def test_a_probe_agrees_with_the_release_number(patch_id):
    with switched(off=[patch_id]):
        assert PATCHES[patch_id].probe(datasets.iterable_dataset) == is_affected(patch_id)


def test_check_command():
    verdicts = check_verdicts("datasets-state-relink")
    before, on, after = (RELEASE.release < (5, 0, 0), "fixed", "not-needed")
    expected = on if is_affected("datasets-state-relink") else "skipped" if before else after
    assert verdicts == {"datasets-state-relink": expected}
