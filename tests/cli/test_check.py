import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.processes import clean_environment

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


def test_a_fixed_release_may_drop_what_the_reproducer_calls(toy):
    toy.release("2.0")
    toy.write("toy/core.py", "")
    result = check(toy)
    assert result["verdict"] == "skipped"
    assert "AttributeError" in result["off"]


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


def test_a_library_is_imported_once_and_the_runs_stay_apart(toy, tmp_path):
    toy.append("toy/core.py", f"runs = []\nopen({str(tmp_path / 'imports')!r}, 'a').write('x')")
    reproducer(
        toy,
        "import os; from toy import core",
        "core.runs.append(os.listdir()); open('litter', 'w')",
        "return Seen('fix' not in core.answer(), str(core.runs))",
    )
    results = json.loads(toy.cli("check", "--json").stdout)
    assert [result["verdict"] for result in results] == ["fixed", "fixed"]
    assert (results[1]["off"], results[1]["on"]) == ("[[]]", "[[]]")
    assert (tmp_path / "imports").read_text() == "x"


def test_without_fork_each_run_gets_a_fresh_process(toy):
    server = toy.folder / "shimkit/cli/_reproducer_server.py"
    server.write_text(server.read_text().replace('sys.platform == "linux"', "False"))
    assert toy.cli("check").stdout.endswith("2 fixed, 0 not-needed, 0 broken, 0 skipped\n")


def test_a_run_after_a_timeout_starts_afresh(toy):
    toy.append(
        "shimkit/patches/toy/extra.py", "PATCH.reproducer(lambda: __import__('signal').pause())"
    )
    finished = toy.cli("check", "--json", "--timeout", "4", check=False)
    assert [result["verdict"] for result in json.loads(finished.stdout)] == ["broken", "fixed"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    stat = Path("/proc", pid, "stat")
    return stat.exists() and ") Z" not in stat.read_text()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_neither_the_reproducer_nor_its_folder(toy, tmp_path, number):
    note = tmp_path / "note"
    reproducer(
        toy,
        "import os, pathlib, time",
        f"pathlib.Path({str(note)!r}).write_text(f'{{os.getpid()}} {{os.getcwd()}}')",
        "time.sleep(600)",
    )
    command = [sys.executable, "-m", "shimkit", "check", "toy-fix"]
    with subprocess.Popen(
        command,
        env=clean_environment(**toy.variables()),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_until(lambda: note.exists() and note.read_text())
        process.send_signal(number)
    pid, folder = note.read_text().split()
    wait_until(lambda: not is_running(pid) and not Path(folder).parents[1].exists())
    assert process.returncode in (128 + number, -signal.SIGKILL)


def test_a_patch_file_that_does_not_load_is_broken(toy):
    toy.append(FIX, "raise OSError('bad sector')")
    assert check(toy)["reason"] == "OSError: bad sector"
