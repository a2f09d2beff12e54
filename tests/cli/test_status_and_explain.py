import json
import os
import pty
import subprocess
import sys

import pytest

from support.processes import clean_environment, run


def test_json_is_a_list_of_records(toy):
    assert json.loads(toy.cli("status", "--json").stdout)[1] == {
        "id": "toy-fix",
        "library": "toy",
        "version": "1.5",
        "state": "pending",
        "reason": "applies on import; fixed in 2.0",
    }


def test_it_ends_with_the_upgrades_that_would_retire_patches(toy):
    assert toy.cli("status").stdout.splitlines()[-2:] == [
        "- Upgrading toy to 2.0 would retire toy-fix.",
        "- No upgrade retires toy-extra.",
    ]


def test_it_marks_an_untested_release_and_says_when_shimkit_can_go(toy):
    (toy.folder / "shimkit/patches/toy/extra.py").unlink()
    toy.release("3.0")
    text = toy.cli("status").stdout
    assert text.startswith("toy 3.0 (newer than 2.0, the newest release tested)")
    assert text.endswith("Nothing here needs shimkit any more: it can be removed.\n")


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_only_on_a_terminal(toy, variables, coloured):
    screen, terminal = pty.openpty()
    environment = clean_environment(**toy.variables(TERM="xterm", NO_COLOR="") | variables)
    subprocess.run([sys.executable, "-m", "shimkit"], stdout=terminal, env=environment, check=True)
    assert (b"\x1b[" in os.read(screen, 10_000)) == coloured
    assert "\x1b" not in toy.cli("status").stdout


def test_the_real_patches_fit_80_columns_with_absent_libraries_last(tmp_path):
    for package, version in {"datasets": "5.0.0", "simpletuner": "4.0.dev0"}.items():
        (tmp_path / package).mkdir()  # Never imported: only the layout is tested.
        (tmp_path / package / "__init__.py").write_text(f"__version__ = '{version}'")
    status = run(sys.executable, "-m", "shimkit", "status").stdout
    assert status.index("datasets 5.0.0") < status.index("Not installed: accelerate")
    assert "verl-" not in status
    explained = run(sys.executable, "-m", "shimkit", "explain", "all").stdout
    assert [line for line in (status + explained).splitlines() if len(line) > 80] == []


def test_explain(toy):
    text = toy.cli("explain", "TOY_FIX").stdout
    for part in ("Wrong.", "A slip.", "toy 1.0 to 1.9; fixed in 2.0", "SHIMKIT_DISABLE=toy-fix"):
        assert part in text


def test_explain_suggests_the_nearest_id(toy):
    finished = toy.cli("explain", "toy-fxi", check=False)
    assert finished.returncode == 2
    assert finished.stderr == "shimkit: no patch matches 'toy-fxi'; did you mean 'toy-fix'?\n"
