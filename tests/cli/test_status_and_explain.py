import json
import os
import pty
import subprocess
import sys

import pytest

import shimkit
from support.processes import clean_environment, run


def test_json_is_a_list_of_records(toy):
    assert json.loads(toy.cli("status", "--json").stdout)[1] == {
        "id": "toy-fix",
        "library": "toy",
        "version": "1.5",
        "state": "pending",
        "reason": "applies on import; fixed in 2.0",
    }


def summary(toy, **variables):
    return " ".join(toy.cli("status", **variables).stdout.split())


def test_it_leads_with_protection_and_the_one_switch_for_more(toy):
    toy.patch("fix", 'window=Window("1.0", "1.9", fixed="2.0"), topic="resume"')
    toy.patch("extra", 'topic="resume", opt_in=True, group="exact-resume"')
    toy.patch("caution", 'topic="rows", warns_only=True')
    assert toy.cli("status").stdout.splitlines()[:7] == [
        "Installed: toy 1.5",
        "",
        "Resuming  protected by 1 patch",
        "          SHIMKIT_ENABLE=exact-resume would add 1 patch",
        "Rows      no default cure applies; 1 patch only warns",
        "Shards    no known fault in what is installed",
        "Metrics   no known fault in what is installed",
    ]
    assert "toy-fix" not in summary(toy)
    assert "Resuming protected by 2 patches Rows" in summary(toy, SHIMKIT_ENABLE="exact-resume")
    assert "Resuming not protected; 1 switched off" in summary(toy, SHIMKIT_DISABLE="toy-fix")
    assert "Resuming partly protected by 1 patch; 1 switched off" in summary(
        toy, SHIMKIT_DISABLE="exact-resume"
    )


def test_it_says_protected_only_of_what_is(toy):
    toy.patch("fix", 'topic="resume"')
    toy.append("shimkit/patches/__init__.py", "LIBRARIES[0].not_covered = {'resume': 'lists'}")
    assert "Resuming protected by 1 patch not in toy: lists Rows" in summary(toy)
    assert "This holds for a job that imports shimkit" in summary(toy)
    assert "Resuming not protected; 1 switched off (toy) Rows" in summary(toy, SHIMKIT_DISABLE="1")
    toy.patch("extra", 'topic="resume", window=Window("1.0", "1.1")')
    assert "partly protected by 1 patch; 1 not for this release (toy)" in summary(toy)
    (toy.folder / "shimkit/patches/toy/extra.py").unlink()
    toy.release("3.0")
    assert "perhaps protected by 1 patch; 1 untested on this release (toy)" in summary(toy)


def test_the_full_list_has_each_symptom_and_the_upgrades_that_retire_patches(toy):
    lines = toy.cli("status", "--all").stdout.splitlines()
    assert lines[lines.index("  toy-fix: pending; fixed in 2.0") + 1].strip() == "Wrong."
    assert lines[-2:] == [
        "- Upgrading toy to 2.0 would retire toy-fix.",
        "- No release yet has the fix for toy-extra.",
    ]


@pytest.mark.parametrize(("change", "cautions"), [("1.5", False), ("2.0", True), ("2.1", False)])
def test_upgrade_advice_says_when_checkpoints_will_not_cross(toy, change, cautions):
    toy.append("shimkit/patches/__init__.py", f"LIBRARIES[0].state_changes = ({change!r},)")
    assert (f"From {change} on, some checkpoints" in summary(toy)) == cautions


def test_it_marks_an_untested_release_and_says_when_shimkit_can_go(toy):
    (toy.folder / "shimkit/patches/toy/extra.py").unlink()
    toy.release("3.0")
    assert summary(toy).startswith("Installed: toy 3.0 (newer than 2.0, the newest release tested)")
    assert "Nothing here needs shimkit any more: it can be removed." in summary(toy)


@pytest.mark.parametrize(
    ("window", "says"),
    [
        ('Window("1.6", fault_is_older=True)', "may have faults that shimkit does not mend"),
        ('Window("1.0", "1.1")', "may have faults that shimkit does not mend"),
        ("1 / 0", "failed toy-fix: ZeroDivisionError"),
    ],
)
def test_no_all_clear_unless_it_is_known(toy, window, says):
    (toy.folder / "shimkit/patches/toy/extra.py").unlink()
    toy.patch("fix", f"window={window}")
    assert says in summary(toy)
    assert "can be removed" not in summary(toy)


def test_no_all_clear_in_an_environment_without_the_libraries(toy):
    (toy.folder / "toy/__init__.py").unlink()
    assert summary(toy) == "No library that shimkit patches is installed here: toy."


def test_alone_it_prints_its_help_and_it_knows_its_version(toy):
    assert toy.cli().stdout == toy.cli("--help").stdout
    assert toy.cli("--version").stdout == f"shimkit {shimkit.__version__}\n"


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_only_on_a_terminal(toy, variables, coloured):
    screen, terminal = pty.openpty()
    environment = clean_environment(**toy.variables(TERM="xterm", NO_COLOR="") | variables)
    subprocess.run(
        [sys.executable, "-m", "shimkit", "status"], stdout=terminal, env=environment, check=True
    )
    assert (b"\x1b[" in os.read(screen, 10_000)) == coloured
    assert "\x1b" not in toy.cli("status").stdout


def test_the_real_patches_fit_80_columns_with_absent_libraries_last(tmp_path):
    for package, version in {"datasets": "5.0.0", "simpletuner": "4.0.dev0"}.items():
        (tmp_path / package).mkdir()  # Never imported: only the layout is tested.
        (tmp_path / package / "__init__.py").write_text(f"__version__ = '{version}'")
    status = run(sys.executable, "-m", "shimkit", "status", "--all").stdout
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
