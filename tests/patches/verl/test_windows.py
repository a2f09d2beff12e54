import pytest

from support.patches import assert_stays_out, assert_three_ways, check_verdicts, ids_of
from support.verl_losses import HAS_DISTILLATION, RELEASE

FIXED_IN = {
    "verl-debug-metrics": (0, 8, 0),
    "verl-ppo-epoch-end": (0, 8, 0),
    "verl-timing-metrics": (0, 9, 0),
    "verl-padding-template": (0, 9, 1),
    "verl-validation-metrics": (0, 9, 1),
}


@pytest.mark.parametrize("patch_id", ids_of("verl"))
def test_three_ways(patch_id):
    if patch_id in ("verl-distillation-padding", "verl-padding-template") and not HAS_DISTILLATION:
        assert_stays_out(patch_id, "not-affected")
    else:
        assert_three_ways(patch_id, affected=RELEASE.release < FIXED_IN.get(patch_id, (99,)))


def test_check_command():
    assert check_verdicts("verl-metric-aggregation") == {"verl-metric-aggregation": "fixed"}
