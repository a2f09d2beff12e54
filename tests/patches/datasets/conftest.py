import pytest
from torch.utils.data import _utils

from shimkit._streams.held_out import pairs

# A loader that has raised is freed by the collector, too late to tell its workers to stop. torch
# then waits this long for each of them before it ends them, by default 5 seconds.
_utils.MP_STATUS_CHECK_INTERVAL = 0.25


@pytest.fixture(autouse=True)
def _no_halves_of_other_tests():
    pairs._pairs.clear()
