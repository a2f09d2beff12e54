import json

import pytest

FIX = "shimkit/patches/toy/fix.py"


def check(toy, *options, **variables):
    finished = toy.cli("check", "toy-fix", "--json", *options, check=False, **variables)
    (result,) = json.loads(finished.stdout)
    assert finished.returncode == (result["verdict"] == "broken")
    return result


def reproducer(toy, *lines):
    toy.append(FIX, "@PATCH.reproducer\ndef other():\n    " + "\n    ".join(lines))


def test_it_shows_progress_and_what_each_run_saw(toy):
    assert toy.cli("check").stdout.splitlines()[5:] == [
        "[2/2] toy-fix",
        "  off: wrong",
        "  on:  wrong+fix",
        "  fixed",
        "",
        "2 fixed, 0 not-needed, 0 broken, 0 skipped",
    ]


def test_the_users_settings_do_not_sway_it(toy):
    assert check(toy, SHIMKIT_DISABLE="all", SHIMKIT_STRICT="1")["verdict"] == "fixed"


def test_a_fixed_release_does_not_need_the_patch(toy):
    toy.release("2.0")
    assert check(toy)["verdict"] == "broken"  # It only claims to be fixed.
    toy.write("toy/core.py", "def answer(): return 'right'")
    assert check(toy)["verdict"] == "not-needed"


@pytest.mark.parametrize(
    ("lines", "saw"),
    [
        (["raise OSError('disk full')"], "OSError: disk full"),
        (["import os; print('last words', flush=True); os._exit(3)"], "exit status 3: last words"),
        (["raise SystemExit(0)"], "exit status 0"),
        (
            ["from toy import core", "assert 'fix' in core.answer()", "return Seen(False, '')"],
            "Assert",
        ),
    ],
)
def test_an_unrelated_failure_is_never_a_success(toy, lines, saw):
    reproducer(toy, *lines)
    result = check(toy)
    assert result["verdict"] == "broken"
    assert saw in result["off"]


def test_a_hang_meets_its_deadline(toy):
    reproducer(toy, "import time; time.sleep(600)")
    assert check(toy, "--timeout", "0.5")["off"] == "no result within 0.5 s"


def test_a_moved_target_is_named(toy):
    toy.append(FIX, 'PATCH.wraps("toy.core", "gone")(mend)')
    assert check(toy)["on"] == "target moved: toy.core has no gone"


def test_it_leaves_no_files_behind(toy, tmp_path):
    reproducer(toy, "import os; open('litter', 'w'); return Seen(False, os.getcwd())")
    scratch = tmp_path / check(toy)["off"]
    assert not scratch.exists()
    assert not list(tmp_path.rglob("litter"))


def test_what_cannot_run_is_skipped_with_the_reason(toy):
    toy.patch("fix", 'window=Window("1.0"), needs=("no_such_package",)')
    assert check(toy)["reason"] == "the reproducer needs no_such_package"
    (toy.folder / "toy/__init__.py").unlink()
    assert check(toy)["verdict"] == "skipped"


@pytest.mark.parametrize("words", [["toy-fxi"], ["--timeout", "0"]])
def test_a_bad_command_line_gets_one_line(toy, words):
    finished = toy.cli("check", *words, check=False)
    assert (finished.returncode, finished.stderr.count("\n")) == (2, 1)
