import json

import pytest

JOB = """
import shimkit
from shimkit.patching import is_applied
from toy import core
def show():
    print(core.answer(), shimkit.status()[0].state, is_applied("toy-extra"))
"""
FIX = "shimkit/patches/toy/fix.py"
ON = ["wrong+fix+extra", "applied", "True"]


@pytest.fixture
def toy(toy):
    toy.patch("extra", 'requires=("toy-fix",)')
    return toy


def record_of_extra(toy, **variables):
    record = json.loads(toy.cli("status", "--json", **variables).stdout)[0]
    return record["state"], record["reason"]


def test_a_patch_comes_and_goes_with_the_one_that_it_requires(toy):
    code = JOB + "show(); shimkit.disable('toy-fix'); show(); shimkit.enable('toy-fix'); show()"
    assert toy.output(code) == [*ON, "wrong", "disabled", "False", *ON]


def test_a_chain_of_requirements(toy):
    toy.patch("atop", 'requires="toy-extra"')
    code = JOB + "show(); shimkit.disable('toy-fix'); show(); shimkit.enable('toy-fix'); show()"
    on = ["wrong+fix+extra+atop", "applied", "True"]
    assert toy.output(code) == [*on, "wrong", "disabled", "False", *on]


def test_the_commands_show_it(toy):
    state, reason = record_of_extra(toy)
    assert state == "pending"
    assert reason.endswith("; requires toy-fix")
    assert "requires toy-fix" in " ".join(toy.cli("status", "--all").stdout.split())
    assert "Requires  toy-fix" in toy.cli("explain", "toy-extra").stdout
    assert "Requires" not in toy.cli("explain", "toy-fix").stdout
    text = toy.cli("status", SHIMKIT_DISABLE="toy-fix").stdout
    assert "toy-extra is off: it requires toy-fix, which is disabled." in text


def test_it_waits_for_a_requirement_in_a_later_module(toy):
    path = toy.folder / FIX
    path.write_text(path.read_text().replace('"toy.core"', '"toy.later"'))
    toy.write("toy/later.py", (toy.folder / "toy/core.py").read_text())
    code = "import functools; held = functools.partial(core.answer); show()\n"
    code += "import toy.later; show(); print(held())"
    before, after = ["wrong", "pending", "False"], ["wrong+extra", "applied", "True"]
    assert toy.output(JOB + code) == [*before, *after, "wrong+extra"]


def test_a_requirement_that_fails_takes_it_along(toy):
    toy.write("toy/later.py", "")
    toy.append(FIX, 'PATCH.wraps("toy.later", "gone")(mend)')
    finished = toy.python("-c", JOB + "show(); import toy.later; show()")
    assert finished.stdout.split() == [*ON, "wrong", "failed", "False"]


def test_a_requirement_that_is_not_for_this_release(toy):
    toy.release("2.0")
    assert toy.output(JOB + "show()") == ["wrong", "not-affected", "False"]
    assert "can be removed" not in toy.cli("status").stdout


def test_a_requirement_that_was_deleted(toy):
    (toy.folder / FIX).unlink()
    assert toy.output(JOB + "show()") == ["wrong", "disabled", "False"]
    assert record_of_extra(toy) == ("disabled", "requires toy-fix, which does not exist")


def test_enabling_it_asks_for_an_opt_in_requirement(toy):
    toy.patch("fix", "opt_in=True")
    assert toy.output(JOB + "show()") == ["wrong", "opt-in", "False"]
    assert toy.output(JOB + "show()", SHIMKIT_ENABLE="toy-extra") == ON
    refused = toy.output(JOB + "show()", SHIMKIT_ENABLE="toy-extra", SHIMKIT_DISABLE="toy-fix")
    assert refused == ["wrong", "disabled", "False"]
    (result,) = json.loads(toy.cli("check", "toy-extra", "--json").stdout)
    assert (result["off"], result["on"]) == ("wrong+fix", "wrong+fix+extra")


def test_patches_that_require_each_other(toy):
    toy.patch("fix", 'requires=("toy-extra",)')
    assert toy.output(JOB + "show()") == ["wrong", "failed", "False"]
    assert record_of_extra(toy) == ("failed", "requires toy-fix, which requires it in turn")


def test_a_pack_may_require_a_patch_of_another_library(toy):
    pack = """
        from shimkit.patching import Patch
        MEAN = Patch("team-mean", symptom="", cause="", cure="", requires=("toy-fix",))
        MEAN.wraps("statistics", "mean")(lambda upstream, data: "mended")
    """
    toy.write("team.py", pack)
    code = """
        import shimkit, statistics
        print(statistics.mean([1]), shimkit.status()[-1].state)
        import toy.core
        print(statistics.mean([1]), shimkit.status()[-1].state)
    """
    assert toy.output(code, SHIMKIT_PACKS="team") == ["1", "pending", "mended", "applied"]
