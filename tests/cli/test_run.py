import signal
import subprocess
import sys
import venv

import pytest

from support.processes import clean_environment, run


def test_arguments_streams_and_exit_code_pass_through(toy):
    job = "import sys, toy.core; print(toy.core.answer(), sys.argv[1:], input()); sys.exit('bye')"
    words = [sys.executable, "-c", job, "--json", "--", "a b", "", "-h"]
    finished = toy.cli("run", *words, input="typed", check=False)
    assert finished.stdout == "wrong+fix ['--json', '--', 'a b', '', '-h'] typed\n"
    assert (finished.returncode, finished.stderr) == (1, "bye\n")


def test_a_schedulers_sigterm_reaches_the_job():
    job = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done"
    command = [sys.executable, "-m", "shimkit", "run", "--", "sh", "-c", job]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_environment()) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 7


def test_the_job_does_not_inherit_pythons_ignored_sigpipe(toy):
    finished = toy.cli("run", "sh", "-c", "kill -PIPE $$", check=False)
    assert finished.returncode == -signal.SIGPIPE


@pytest.mark.parametrize(("words", "code"), [(["no-such-command"], 127), (["/"], 126), ([], 2)])
def test_what_cannot_be_run_gets_one_line(toy, words, code):
    finished = toy.cli("run", *words, check=False)
    assert (finished.returncode, finished.stderr.count("\n")) == (code, 1)


def test_a_python_without_shimkit_is_named_and_still_run(tmp_path):
    venv.create(tmp_path / "other")
    python = tmp_path / "other/bin/python"
    (tmp_path / "job").write_text(f"#!{python}\nprint('ran')")
    (tmp_path / "job").chmod(0o755)
    for command in ([python, "job"], ["./job"]):
        finished = run(sys.executable, "-m", "shimkit", "run", *command)
        assert finished.stdout == "ran\n"
        assert f"not installed for {python}" in finished.stderr
