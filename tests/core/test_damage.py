"""Whatever is missing or damaged, the import succeeds, one warning says so, and so does status."""

import compileall
import json
import shutil

import pytest

JOB = """
import shimkit
from toy import core
print(core.answer(), *(record.state for record in shimkit.status()))
print(shimkit.status()[-1].reason)
"""
DAMAGE = {
    "no packaging": ("packaging/__init__.py", "raise ModuleNotFoundError('no packaging')"),
    "no wrapt": ("wrapt/__init__.py", "raise ModuleNotFoundError('no wrapt')"),
    "engine": ("shimkit/_core/engine.py", "not Python at all"),
    "wrapping": ("shimkit/_core/wrapping.py", "raise OSError('bad sector')"),
    "public module": ("shimkit/patching.py", "raise OSError('bad sector')"),
    "library's folder": ("shimkit/patches/toy/__init__.py", "raise SystemExit('bad sector')"),
}


@pytest.mark.parametrize("options", [[], ["-W", "error"]])
@pytest.mark.parametrize("name", DAMAGE)
def test_damage_that_takes_every_patch(toy, name, options):
    toy.write(*DAMAGE[name])
    finished = toy.python(*options, "-c", JOB)
    states, reason = finished.stdout.splitlines()
    assert states == "wrong failed failed"
    assert finished.stderr.count("ShimkitWarning: ") == 1
    assert reason in finished.stderr


@pytest.mark.parametrize("name", DAMAGE)
def test_the_command_says_failed_and_disabling_silences_it(toy, name):
    toy.write(*DAMAGE[name])
    assert {r["state"] for r in json.loads(toy.cli("status", "--json").stdout)} == {"failed"}
    text = toy.cli("status").stdout
    assert "failed" in text
    assert "can be removed" not in text
    code = "import shimkit, toy.core; print(toy.core.answer())"
    assert toy.output(code, SHIMKIT_DISABLE="all") == ["wrong"]


@pytest.mark.parametrize("name", DAMAGE)
def test_strict_mode_raises_for_it(toy, name):
    toy.write(*DAMAGE[name])
    finished = toy.python("-c", JOB, check=False, SHIMKIT_STRICT="1")
    assert "shimkit.ShimkitWarning: " in finished.stderr
    assert finished.returncode == 1


def test_a_pack_imports_without_wrapt(toy):
    toy.write(*DAMAGE["no wrapt"])
    assert toy.output("from shimkit.patching import Patch, temporarily; print('in')") == ["in"]


def test_one_broken_patch_file_spares_the_others(toy):
    toy.write("shimkit/patches/toy/zebra.py", "raise OSError('bad sector')")
    finished = toy.python("-c", JOB)
    assert finished.stdout == "wrong+fix opt-in applied failed\nOSError: bad sector\n"
    assert finished.stderr.count("toy-zebra could not be applied") == 1


def test_a_missing_folder_of_patches(toy):
    shutil.rmtree(toy.folder / "shimkit/patches/toy")
    finished = toy.python("-c", JOB)
    assert finished.stdout == "wrong failed\nshimkit.patches.toy is missing from this install\n"
    assert finished.stderr.count("ShimkitWarning: ") == 1


def test_even_damaged_settings_do_not_break_the_import(toy):
    toy.write("shimkit/_core/settings.py", "not Python at all")
    finished = toy.python("-c", JOB, SHIMKIT_ENABLE="all")
    assert finished.stdout.startswith("wrong failed failed")
    assert finished.stderr.count("ShimkitWarning: ") == 1


@pytest.mark.parametrize("kind", ["zip", "pyc", "zipped pyc"])
def test_installs_without_source_files(toy, tmp_path, kind):
    if "pyc" in kind:
        compileall.compile_dir(toy.folder / "shimkit", legacy=True, quiet=1)
        for source in (toy.folder / "shimkit").rglob("*.py"):
            source.unlink()
    path = str(toy.folder)
    if "zip" in kind:
        path += ":" + shutil.make_archive(tmp_path / "packed", "zip", toy.folder, "shimkit")
        shutil.rmtree(toy.folder / "shimkit")
    words = toy.output(JOB, PYTHONPATH=path, SHIMKIT_ENABLE="toy-extra")
    assert words[:3] == ["wrong+fix+extra", "applied", "applied"]
    assert "2 fixed" in toy.cli("check", PYTHONPATH=path).stdout
