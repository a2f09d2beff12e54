import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from support.docs import assert_examples_run
from support.processes import clean_environment, run

SCRIPT = """
import argparse
from helper import ROWS

argparse.ArgumentParser().parse_args()
print("loading")

class Rows:
    def __init__(self, rows):
        self.rows, self.at = rows, 0
    def __iter__(self):
        for self.at, row in enumerate(self.rows[self.at:], self.at + 1):
            yield row
    def state_dict(self):
        return self.at
    def load_state_dict(self, at):
        self.at = at

def sound(rank, world_size):
    return Rows(ROWS[rank::world_size])

def unsplit(rank, world_size):
    return Rows(ROWS)

def broken():
    yield 1 / 0
"""


@pytest.fixture(autouse=True)
def _project():
    Path("my job").mkdir()
    Path("my job/train.py").write_text(SCRIPT)
    Path("my job/helper.py").write_text("ROWS = range(12)")


def verify(*words, **options):
    return run(sys.executable, "-m", "shimkit", "verify", *words, check=False, **options)


@pytest.mark.parametrize(
    ("words", "code", "results"),
    [
        (["train.py:sound"], 0, [True] * 5),
        (["train:unsplit"], 1, [True, True, False, True, True]),
        (["./train.py:sound", "--max-rows", "6"], 0, [None] * 5),
    ],
)
def test_json_and_the_exit_code(words, code, results):
    finished = verify(*words, "--ranks", "2", "--json", cwd="my job")
    records = json.loads(finished.stdout)
    assert [list(record) for record in records] == [["check", "ok", "detail"]] * 5
    assert ([record["ok"] for record in records], finished.returncode) == (results, code)


@pytest.mark.parametrize(
    ("target", "says"),
    [
        ("my job/trian.py:sound", "there is no file my job/trian.py"),
        ("my job/train.py:make", "has no make; it defines sound, unsplit, broken"),
        ("my job/train.py", "expected FILE.py:FUNCTION"),
        ("my job/train.py:sound()", "expected FILE.py:FUNCTION"),
        ("nowhere.train:sound", "there is no module nowhere.train"),
        ("my job/train.py:ROWS", "must be a function"),
    ],
)
def test_a_wrong_target_gets_one_line(target, says):
    finished = verify(target)
    (line,) = finished.stderr.replace("loading\n", "").splitlines()
    assert says in line
    assert finished.returncode == 2


@pytest.mark.parametrize(
    ("helper", "function", "says"),
    [
        ("ROWS = []", "broken", "yield 1 / 0"),
        ("import nowhere", "sound", "No module named 'nowhere'"),
        ("not Python at all", "sound", "SyntaxError"),
    ],
)
def test_an_error_in_the_users_code_has_their_traceback_and_not_ours(helper, function, says):
    Path("my job/helper.py").write_text(helper)
    finished = verify(f"my job/train.py:{function}")
    frames = [line for line in finished.stderr.splitlines() if line.startswith("  File")]
    assert frames
    assert all("my job" in frame for frame in frames), finished.stderr
    assert says in finished.stderr
    assert finished.returncode == 2


def test_a_script_that_exits_as_it_is_imported():
    Path("my job/helper.py").write_text("raise SystemExit(0)")
    finished = verify("my job/train.py:sound")
    assert (finished.returncode, "__main__" in finished.stderr) == (2, True)


def test_a_progress_bar_only_on_a_terminal():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "shimkit", "verify", "my job/train.py:sound"]
    subprocess.run(command, stderr=terminal, env=clean_environment(), check=True)
    assert b"] 1/50,000 rows" in os.read(screen, 10_000)
    assert verify("my job/train.py:sound").stderr == "loading\n"


def test_the_manuals_examples():
    assert_examples_run("docs/verify.md")
