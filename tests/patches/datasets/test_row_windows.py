import pytest

from support.oracle import ROW_PATCHES
from support.patches import assert_three_ways
from support.streams import RELEASE

AFFECTED = {  # From, and up to but not including.
    "datasets-arrow-skip": ((4, 8, 0), (5, 0, 0)),
    "datasets-column-lengths": ((0,), (5, 0, 1)),
    "datasets-concatenation-split": ((0,), (5, 2, 0)),
    "datasets-held-out-leak": ((0,), (99,)),
    "datasets-idle-workers": ((0,), (5, 1, 0)),
    "datasets-interleaving-split": ((0,), (4, 6, 0)),
    "datasets-later-epochs": ((4, 6, 0), (5, 1, 0)),
    "datasets-mixed-source-rows": ((4, 8, 3), (99,)),
    "datasets-node-split": ((4, 8, 0), (4, 8, 3)),
    "datasets-skip-after-split": ((0,), (5, 1, 0)),
    "datasets-unseeded-split": ((0,), (99,)),
}


@pytest.mark.parametrize("patch_id", ROW_PATCHES)
def test_three_ways(patch_id):
    first, fixed = AFFECTED[patch_id]
    assert_three_ways(patch_id, affected=first <= RELEASE.release < fixed)
