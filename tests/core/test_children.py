import pytest

JOB = """
import multiprocessing, subprocess, sys

def report():
    from toy import core
    print(core.answer(), flush=True)

def start(method):
    if method == "subprocess":
        subprocess.run([sys.executable, "-c", "import job; job.report()"], check=True)
    else:
        child = multiprocessing.get_context(method).Process(target=report)
        child.start()
        child.join()

def main(method):
    start(method)  # This also starts the fork server, before any setting exists.
    import shimkit
    start(method)
    shimkit.enable("toy-extra")
    shimkit.disable("toy-fix")
    start(method)

if __name__ == "__main__":
    main(sys.argv[1])
"""


@pytest.mark.parametrize("method", ["subprocess", "fork", "spawn", "forkserver"])
def test_a_child_has_the_settings_of_the_moment_it_starts(toy, method):
    toy.write("job.py", JOB)
    finished = toy.python(toy.folder / "job.py", method)
    assert finished.stdout.split() == ["wrong", "wrong+fix", "wrong+extra"], finished.stderr


@pytest.mark.parametrize(
    ("value", "armed"), [("1", True), (" 'True' ", True), ("ON", True), ("0", False), ("", False)]
)
def test_the_variable_alone_arms_a_python(toy, value, armed):
    code = "import sys; print(any('shimkit' in name for name in sys.modules))"
    assert toy.output(code, SHIMKIT_ACTIVE=value) == [str(armed)]


def test_installing_alone_loads_nothing(toy):
    assert (
        toy.output("import sys; print(*(name for name in sys.modules if 'shimkit' in name))") == []
    )


def test_a_broken_install_does_not_disturb_an_unrelated_python(toy):
    toy.write("shimkit/_core/hook.py", "not Python at all")
    assert toy.output("print('fine')", SHIMKIT_ACTIVE="1") == ["fine"]
