import collections
import gc
import os
import random
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from shimkit._core import settings as shimkit_settings
from shimkit._core import wrapping
from shimkit._core.arming import ARMING
from shimkit._core.rebinding import PARTIALS
from shimkit._rigs.reproducing import offline_environment
from support.patches import left_in_other_packages, switched
from support.toy import Toy

# The libraries read these as they are imported, which is before any fixture runs.
_scratch = tempfile.TemporaryDirectory(prefix="shimkit-tests-")
os.environ.update(offline_environment(_scratch.name))

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# Each patch's own proof, and the promises on checkpoints and the manual.
_NEVER_LEFT_OUT = ("three_ways", "stored_checkpoints", "manual", "readme")


def pytest_addoption(parser):
    parser.addoption(
        "--reverse-undeclared-order",
        action="store_true",
        help="nest wrappers that declare no order the other way round",
    )
    parser.addoption(
        "--sample-cases",
        action="store_true",
        help="run a fixed third of the cases of each file",
    )


def pytest_configure(config):
    if config.getoption("--reverse-undeclared-order"):
        wrapping.tie_break = lambda ids: sorted(ids, reverse=True)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sample-cases"):
        return
    files, left_out = collections.defaultdict(list), set()
    for item in items:
        if not any(name in item.name for name in _NEVER_LEFT_OUT):
            files[item.path].append(item)
    for cases in files.values():
        left_out.update(random.Random(0).sample(cases, len(cases) * 2 // 3))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    # The libraries are in by now. Setting their objects aside speeds up forks and switches.
    gc.freeze()
    PARTIALS.find()  # Once, and not again in each forked rank that switches a patch.


@pytest.fixture(autouse=True, scope="session")
def _nothing_is_left_once_all_is_off():
    yield
    with switched(off=["all"]):
        assert left_in_other_packages() == []


@pytest.fixture(autouse=True)
def _default_settings_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    monkeypatch.undo()
    for name in ("SHIMKIT_DISABLE", "SHIMKIT_ENABLE", "SHIMKIT_STRICT"):
        os.environ.pop(name, None)
    ARMING.follow_settings()
    shimkit_settings._warned.clear()


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path / "site")


@pytest.fixture(params=["on", "off"])
def _either_way(request):
    """Run a test with shimkit and without."""
    with switched(off=["all"] * (request.param == "off")):
        yield
