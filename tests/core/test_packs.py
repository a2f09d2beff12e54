"""Outside patches get all that ours get, and a broken pack harms nothing else."""

import json
import sys

import pytest

from support.docs import assert_examples_run

PACK = """
from shimkit.patching import Patch, Seen, Window

MEAN = Patch("team-mean", symptom="Wrong.", cause="A slip.", cure="Right.", {options})

@MEAN.wraps({module!r}, "answer")
def mend(upstream, *args):
    return upstream() + "+team"

@MEAN.reproducer
def reproduce():
    import {module}
    return Seen("team" not in {module}.answer(), {module}.answer())
"""
ANSWER = "import lib.sums; print(lib.sums.answer())"
STATE = "print(shimkit.status()[-1].state)"
NAMED = {"SHIMKIT_PACKS": "our_team.Patches"}


@pytest.fixture
def pack(toy):
    def write(module="lib.sums", options='window=Window("1.0", "1.9", fixed="2.0")', folder="."):
        toy.write(f"{folder}/our_team/__init__.py", "")
        toy.write(f"{folder}/our_team/Patches.py", PACK.format(module=module, options=options))

    toy.write("lib/__init__.py", "__version__ = '1.5'")
    toy.write("lib/sums.py", "def answer(): return 'wrong'")
    return write


def test_nothing_is_loaded_unless_it_is_named(toy, pack):
    pack()
    code = f"import shimkit, sys; {ANSWER}; shimkit.status(); print('our_team' in sys.modules)"
    assert toy.output(code) == ["wrong", "False"]


@pytest.mark.parametrize(
    "imports", ["shimkit", "lib.sums, shimkit", "our_team.Patches", "lib.sums, our_team.Patches"]
)
def test_it_applies_however_the_imports_go(toy, pack, imports):
    pack()
    assert toy.output(f"import {imports}; {ANSWER}", **NAMED) == ["wrong+team"]


@pytest.mark.parametrize("value", [" 'our_team.Patches' ", "[our_team.Patches, our_team.Patches]"])
def test_the_variable_as_people_type_it(toy, pack, value):
    pack()
    assert toy.output(f"import shimkit; {ANSWER}", SHIMKIT_PACKS=value) == ["wrong+team"]


def test_it_is_lazy_has_a_window_and_can_be_switched(toy, pack):
    pack()
    code = f"""
        import shimkit, sys
        {STATE}; print('lib' in sys.modules); {ANSWER}; {STATE}
        shimkit.disable("team-*"); {ANSWER}; {STATE}
    """
    assert toy.output(code, **NAMED) == [
        "pending",
        "False",
        "wrong+team",
        "applied",
        "wrong",
        "disabled",
    ]
    assert toy.output(f"import shimkit; {ANSWER}", SHIMKIT_DISABLE="team-mean", **NAMED) == [
        "wrong"
    ]
    toy.write("lib/__init__.py", "__version__ = '2.0'")
    assert toy.output(f"import shimkit; {ANSWER}; {STATE}", **NAMED) == ["wrong", "fixed-upstream"]


@pytest.mark.parametrize("module", ["toy.core", "single", "space.inner", "top"])
def test_any_kind_of_library(toy, pack, module):
    for name in ("single.py", "space/inner.py", "top/__init__.py"):
        toy.write(name, "def answer(): return 'wrong'")
    pack(module, options="")
    (answer,) = toy.output(f"import shimkit, {module}; print({module}.answer())", **NAMED)
    assert answer == ("wrong+fix+team" if module == "toy.core" else "wrong+team")
    assert "1 fixed" in toy.cli("check", "team-mean", **NAMED).stdout


def test_a_function_written_in_c(toy):
    toy.write(
        "team.py",
        """
        from shimkit.patching import Patch
        CLOCK = Patch("team-clock", symptom="", cause="", cure="")
        CLOCK.wraps("time", "thread_time")(lambda upstream: "stopped")
        """,
    )
    code = "import shimkit, time; print(time.thread_time())"
    assert toy.output(code, SHIMKIT_PACKS="team") == ["stopped"]
    (result,) = json.loads(toy.cli("check", "team-*", "--json", SHIMKIT_PACKS="team").stdout)
    assert result["reason"] == "the patch has no reproducer"


def test_the_commands_find_a_pack_in_the_current_folder(toy, pack):
    pack(folder="..", options='opt_in=True, group="team-extras"')
    toy.write("bin/shimkit-script", "from shimkit.cli import main; raise SystemExit(main())")

    def command(*words):
        return toy.python(toy.folder / "bin/shimkit-script", *words, **NAMED).stdout

    assert "SHIMKIT_ENABLE=team-extras would add 1 patch" in command("status")
    assert "A slip." in command("explain", "team-mean")
    assert "3 fixed" in command("check")


JOB = """
import multiprocessing, sys

def report():
    import lib.sums
    print(lib.sums.answer(), flush=True)

if __name__ == "__main__":
    import shimkit
    child = multiprocessing.get_context(sys.argv[1]).Process(target=report)
    child.start()
    child.join()
    report()
"""


@pytest.mark.parametrize("active", ["", "1"])
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pack_beside_the_script_reaches_children(toy, pack, method, active):
    pack(folder="project", options="opt_in=True")
    toy.write("project/job.py", JOB)
    variables = {"SHIMKIT_ACTIVE": active, "SHIMKIT_ENABLE": "team-mean", **NAMED}
    finished = toy.python(toy.folder / "project/job.py", method, **variables)
    assert (finished.stdout.split(), finished.stderr) == (["wrong+team"] * 2, "")


@pytest.mark.parametrize("active", ["", "1"])
@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        (None, "No module named 'our_team'"),
        ("import nowhere", "No module named 'nowhere'"),
        ("not Python at all", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("Patch('a-b', symptom='', cause='', cure='', window=Window('4.x'))", "not '4.x'"),
        ("Patch('a-b', symptom='', cause='', cure='', topic='data')", "must be one of"),
        ("del MEAN", "it binds no Patch to a name"),
        ("MEAN.id = 'toy-fix'", "'toy-fix' is already taken"),
        ("IDLE = Patch('team-idle', symptom='', cause='', cure='')", "team-idle wraps nothing"),
        ("Patch('Team Fix', symptom='', cause='', cure='')", "lower-case words and hyphens"),
    ],
)
def test_a_broken_pack_warns_once_and_harms_nothing_else(toy, pack, ending, reason, active):
    if ending:
        pack()
        toy.append("our_team/Patches.py", ending)
    child = f"import toy.core; print(toy.core.answer()); {ANSWER}"
    code = f"""
        import shimkit, subprocess, sys
        {child}; {STATE}; sys.stdout.flush()
        subprocess.run([sys.executable, "-c", {child!r}])
    """
    variables = {"SHIMKIT_ACTIVE": active, "SHIMKIT_DISABLE": "team-mean", **NAMED}
    finished = toy.python("-c", code, **variables)
    assert finished.stdout.split() == ["wrong+fix", "wrong", "failed", "wrong+fix", "wrong"]
    assert finished.stderr.count("ShimkitWarning: ") == 1
    assert reason in finished.stderr


def test_a_pack_that_is_never_found_is_named_by_the_end(toy):
    finished = toy.python("-c", "pass", SHIMKIT_ACTIVE="1", SHIMKIT_PACKS="nowhere")
    assert "nowhere could not be loaded" in finished.stderr
    assert "failed" in toy.cli("status", SHIMKIT_PACKS="nowhere").stdout
    assert toy.cli("check", check=False, SHIMKIT_PACKS="nowhere").returncode == 1


def test_a_path_in_place_of_a_name_gets_the_name(toy):
    finished = toy.python("-c", "import shimkit", SHIMKIT_PACKS="./our_team/patches.py")
    assert "named as in an import, such as our_team.patches" in finished.stderr


def test_the_manuals_pack_works_as_written():
    assert_examples_run("docs/packs.md")


@pytest.mark.parametrize("active", ["", "1"])
def test_the_script_may_name_its_packs_itself(toy, pack, active):
    pack()
    code = f"import os; os.environ.update({NAMED}); import shimkit; {ANSWER}"
    assert toy.output(code, SHIMKIT_ACTIVE=active) == ["wrong+team"]


@pytest.mark.parametrize("launcher", [[], ["-m", "shimkit", "run", sys.executable]])
@pytest.mark.parametrize("folder", ["..", "project"])
def test_a_pack_that_needs_the_scripts_folder_in_strict_mode(toy, pack, folder, launcher):
    pack(folder=folder)
    toy.append(f"{folder}/our_team/Patches.py", "import neighbour")
    toy.write("project/neighbour.py", "")
    toy.write("project/job.py", JOB)
    words = [*launcher, toy.folder / "project/job.py", "spawn"]
    finished = toy.python(*words, SHIMKIT_STRICT="1", **NAMED)
    assert (finished.stdout.split(), finished.stderr) == (["wrong+team"] * 2, "")


def test_status_lists_a_missing_pack_in_strict_mode_too(toy):
    assert (
        "failed    nowhere" in toy.cli("status", SHIMKIT_PACKS="nowhere", SHIMKIT_STRICT="1").stdout
    )
