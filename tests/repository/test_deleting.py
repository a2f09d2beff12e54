"""Any patch's file can be deleted once upstream has its fix."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import shimkit
from support.patches import PATCHES
from support.processes import run

# Each turn is a fork of a process that has yet to import shimkit, but has all that it depends on.
DELETE_EACH_IN_TURN = """
import json, os, packaging.version, pathlib, sys, wrapt

for path in map(pathlib.Path, sys.argv[1:]):
    aside = path.rename("aside")
    if os.fork() == 0:
        from shimkit._core.registry import REGISTRY
        loaded = [patch.id for patch in REGISTRY.all_patches()]
        print(json.dumps([loaded, REGISTRY.broken_files]), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
    aside.rename(path)
"""


def file_of(patch_id):
    return "shimkit/patches/" + patch_id.replace("-", "/", 1).replace("-", "_") + ".py"


@pytest.fixture(scope="module")
def without(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deleting")
    shutil.copytree(Path(shimkit.__file__).parent, folder / "shimkit")
    command = [sys.executable, "-c", DELETE_EACH_IN_TURN, *map(file_of, PATCHES)]
    lines = run(*command, cwd=folder, env={"PYTHONDONTWRITEBYTECODE": ""}).stdout.splitlines()
    return dict(zip(PATCHES, map(json.loads, lines), strict=True))


@pytest.mark.parametrize("patch_id", sorted(PATCHES))
def test_the_other_patches_load_without_it(without, patch_id):
    loaded, broken = without[patch_id]
    assert broken == {}
    assert set(loaded) == PATCHES.keys() - {patch_id}
