"""What the tests of every library share."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import sysconfig
from types import FunctionType
from unittest import mock

import shimkit
from shimkit._core import settings
from shimkit._core.arming import ARMING
from shimkit._core.rebinding import namespace_of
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
    An affected release is also mended with the library's other patches off.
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
    if affected:
        assert_works_alone(patch_id)


def with_requirements(patch_id):
    required = map(with_requirements, PATCHES[patch_id].requires)
    return {patch_id}.union(*required)


def assert_works_alone(patch_id):
    """Of its library's patches, it needs only those that it `requires`."""
    patch, kept = PATCHES[patch_id], with_requirements(patch_id)
    settings._warned.clear()  # A reproducer may look for a warning that is given once.
    with switched(on=kept, off=set(ids_of(patch.library.name)) - kept):
        alone = patch.reproduce()
        assert state_of(patch_id) == "applied"
    assert not alone.fault, f"with the library's other patches off: {alone.text}"


def left_in_other_packages():
    """Name each function of shimkit's that another package's module or class holds."""
    ours = os.path.dirname(shimkit.__file__) + os.sep

    def search(label, namespace, depth):
        for name, value in list(namespace.items()):
            if type(value) in (classmethod, staticmethod):
                value = value.__func__
            if type(value) is FunctionType and value.__code__.co_filename.startswith(ours):
                yield f"{label}.{name}"
            elif depth == 0 and issubclass(type(value), type):
                if vars(value).get("__module__") == label:
                    yield from search(f"{label}.{name}", vars(value), 1)
            elif depth == 1 and issubclass(type(value), dict):  # Such as a pickler's table.
                table = dict(dict.items(value)) | getattr(value, "__dict__", {})
                yield from search(f"{label}.{name}", table, 2)

    installed = tuple({sysconfig.get_path(kind) for kind in ("purelib", "platlib", "stdlib")})
    found = []
    for name, module in list(sys.modules.items()):
        namespace = namespace_of(module)
        # Ray's two wrappers are no patch: they carry the settings, the switching off included.
        is_exempt = name.partition(".")[0] in ("shimkit", "ray")
        if not is_exempt and str(namespace.get("__file__")).startswith(installed):
            found += search(name, namespace, 0)
    return found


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
