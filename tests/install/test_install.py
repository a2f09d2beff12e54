"""Real installs, outside the checkout, under pip and uv. These reach the package index."""

import shutil
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from shimkit import __version__
from support.processes import run

ARMED = "import sys; print('shimkit' in sys.modules)"
UV = find_uv_bin()


@pytest.fixture(scope="module")
def artefacts(tmp_path_factory):
    folder, checkout = tmp_path_factory.mktemp("artefacts"), Path(__file__).parents[2]
    clone = folder / "clone"
    shutil.copytree(checkout, clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
        run("git", *words, cwd=clone)
    run(UV, "build", "--python", sys.executable, "--out-dir", folder, clone)
    return {
        "wheel": list(folder.glob("*.whl")),
        "sdist": list(folder.glob("*.tar.gz")),
        "editable": ["--editable", clone],
        "git": [f"git+{clone.as_uri()}"],
    }


@pytest.fixture
def python(tmp_path):
    run(UV, "venv", "--python", sys.executable, tmp_path / "venv")
    return tmp_path / "venv/bin/python"


def installer(name, python, verb):
    if name == "uv":
        return [UV, "pip", verb, "--python", python]
    return [sys.executable, "-m", "pip", "--python", python, verb, *["-y"] * (verb == "uninstall")]


@pytest.mark.parametrize("name", ["pip", "uv"])
@pytest.mark.parametrize("kind", ["wheel", "sdist", "editable", "git"])
def test_the_start_up_hook_comes_and_goes_with_the_package(artefacts, python, name, kind):
    run(*installer(name, python, "install"), *artefacts[kind])
    assert run(python, "-c", ARMED).stdout == "False\n"
    assert run(python, "-c", ARMED, env={"SHIMKIT_ACTIVE": "1"}).stdout == "True\n"
    shimkit = python.with_name("shimkit")
    assert run(shimkit, "run", python, "-c", ARMED).stdout == "True\n"
    assert run(shimkit, "--version").stdout == f"shimkit {__version__}\n"
    assert "start-up hook" not in run(shimkit, "status").stdout

    run(*installer(name, python, "uninstall"), "shimkit")
    assert list(python.parents[1].rglob("*shimkit*")) == []
    finished = run(python, "-c", ARMED, env={"SHIMKIT_ACTIVE": "1"})
    assert (finished.stdout, finished.stderr) == ("False\n", "")


def test_under_target_status_says_so_and_run_works_anyway(artefacts, python, tmp_path):
    target = tmp_path / "target"
    run(*installer("pip", python, "install"), "--target", target, *artefacts["wheel"])
    (target / "sitecustomize.py").write_text("import builtins; builtins.theirs = 'theirs'")
    shimkit, variables = [python, "-m", "shimkit"], {"PYTHONPATH": str(target)}
    assert "start-up hook cannot run" in run(*shimkit, "status", env=variables).stdout
    grandchild = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {ARMED!r}])"
    finished = run(*shimkit, "run", python, "-c", f"{grandchild}; print(theirs)", env=variables)
    assert (finished.stdout.split(), finished.stderr) == (["True", "theirs"], "")


JOB = """
import shimkit, datasets
print({record.state for record in shimkit.status() if record.library == "datasets"})
"""


@pytest.mark.parametrize(("release", "reason"), [(sys.executable, "packaging"), ("3.9", "3.10")])
def test_another_python_below_shimkit_run_warns_once_and_goes_on(
    artefacts, python, tmp_path, release, reason
):
    """shimkit is on its path, but without its dependency, or is too new for it."""
    found = run(UV, "python", "find", release, env={"PYENV_VERSION": "3.9"}, check=False)
    if found.returncode:
        pytest.skip(f"there is no Python {release} on this machine")
    run(UV, "venv", "--python", found.stdout.strip(), tmp_path / "other")
    run(*installer("uv", python, "install"), "packaging")
    run(*installer("uv", python, "install"), "--no-deps", "--target", "target", *artefacts["wheel"])
    Path("target/datasets").mkdir()  # Only its import is under test.
    Path("target/datasets/__init__.py").write_text("__version__ = '5.0.0'")
    job = [tmp_path / "other/bin/python", "-c", JOB]
    finished = run(
        python, "-m", "shimkit", "run", *job, env={"PYTHONPATH": str(tmp_path / "target")}
    )
    assert finished.stdout == "{'failed'}\n"
    (warning,) = [line for line in finished.stderr.splitlines() if "ShimkitWarning" in line]
    assert reason in warning
