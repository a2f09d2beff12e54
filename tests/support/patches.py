"""What the tests of every library share."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
from unittest import mock

import shimkit
from shimkit._core.arming import ARMING
from shimkit._core.registry import REGISTRY

PATCHES = {patch.id: patch for patch in REGISTRY.all_patches()}
assert not REGISTRY.broken_files, REGISTRY.broken_files


def ids_of(library):
    return [patch.id for patch in PATCHES.values() if patch.library.name == library]


def state_of(patch_id):
    return next(record.state for record in shimkit.status() if record.id == patch_id)


@contextlib.contextmanager
def switched(*, on=(), off=()):
    """Enable, then disable, for the length of a block."""
    try:
        with mock.patch.dict(os.environ):
            if on:
                shimkit.enable(*on)
            if off:
                shimkit.disable(*off)
            yield
    finally:
        ARMING.follow_settings()


def assert_three_ways(patch_id, *, affected):
    """The fault shows with the patch off and is gone with it on, or the patch stays out.

    The caller says whether this release is `affected`, from its own table and not the patch's.
    """
    patch = PATCHES[patch_id]
    with switched(off=[patch_id]):
        off = patch.reproduce()
    with switched(on=[patch_id]):
        on = patch.reproduce()
        state = state_of(patch_id)
    assert off.fault == affected, off.text
    assert not on.fault, on.text
    assert state in (("applied",) if affected else ("fixed-upstream", "not-affected"))


def assert_stays_out(patch_id, state):
    """For a release on which the reproducer cannot run, as it lacks the feature."""
    with switched(on=[patch_id]):
        for target in PATCHES[patch_id].targets:
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(target.module)
        assert state_of(patch_id) == state


def check_verdicts(*patterns):
    """Run the real `shimkit check`, and return the verdict for each id."""
    command = [sys.executable, "-m", "shimkit", "check", "--json", *patterns]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return {result["id"]: result["verdict"] for result in json.loads(finished.stdout)}
