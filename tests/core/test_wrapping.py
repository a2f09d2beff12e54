import types

import pytest

from shimkit._core.wrapping import Site

START = "import shimkit\nfrom toy import core\n"


def test_every_kind_of_function_is_wrapped_and_restored(toy):
    code = """
        from toy import core
        before = dict(vars(core.Thing)), core.answer
        import shimkit
        print(core.Thing().method(), core.Thing.build(), core.Thing().helper())
        shimkit.disable("toy-*")
        print((dict(vars(core.Thing)), core.answer) == before)
    """
    assert toy.output(code) == [*["wrong+fix"] * 3, "True"]


def test_patches_nest_in_one_order_and_come_off_separately(toy):
    code = """
for call, name in ["enable", "extra"], ["disable", "fix"], ["enable", "fix"], ["disable", "extra"]:
    getattr(shimkit, call)("toy-" + name)
    print(core.answer())
"""
    expected = ["wrong+fix+extra", "wrong+extra", "wrong+fix+extra", "wrong+fix"]
    assert toy.output(START + code) == expected


def test_a_fix_that_two_patches_share_runs_once_until_both_are_off():
    module = types.ModuleType("toy")
    module.answer = lambda: "wrong"
    site = Site(module, "answer")

    def shared(upstream):
        return upstream() + "+shared"

    site.add("toy-a", shared)
    site.add("toy-b", shared)
    assert module.answer() == "wrong+shared"
    site.remove("toy-a")
    assert module.answer() == "wrong+shared"
    site.remove("toy-b")
    assert module.answer() == "wrong"


def test_disabling_works_under_someone_elses_wrapper(toy):
    code = """
ours = core.answer
core.answer = lambda: ours() + "+theirs"
for call in [shimkit.disable, shimkit.enable] * 2:
    call("toy-fix")
    print(core.answer())
"""
    assert toy.output(START + code) == ["wrong+theirs", "wrong+fix+theirs"] * 2


def test_disabling_reaches_objects_from_before_a_reload(toy):
    code = """
import importlib
old = core.Thing()
importlib.reload(core)
shimkit.disable("all")
print(old.method(), core.Thing().method(), core.answer())
"""
    assert toy.output(START + code) == ["wrong"] * 3


def test_wrapped_functions_pickle_copy_and_describe_themselves(toy):
    code = """
import copy, inspect, pickle
print(pickle.loads(pickle.dumps(core.answer)) is core.answer, inspect.signature(core.answer))
print(pickle.loads(pickle.dumps(core.Thing().method))(), copy.deepcopy(core.Thing().method)())
"""
    assert toy.output(START + code) == ["True", "(number=0)", "wrong+fix", "wrong+fix"]


def test_names_and_partials_bound_earlier_follow_both_ways(toy):
    code = """
        import functools, pickle
        from toy.core import answer as alias
        held = functools.partial(alias, number=1)
        import shimkit
        print(alias(), pickle.loads(pickle.dumps(held))())
        shimkit.disable("all")
        print(alias(), pickle.loads(pickle.dumps(held))())
    """
    assert toy.output(code) == ["wrong+fix", "wrong+fix", "wrong", "wrong"]


def test_applying_logs_one_info_line(toy):
    logs = "import logging, sys; logging.basicConfig(level=0, stream=sys.stdout)\n"
    assert toy.output(logs + START) == ["INFO:shimkit:applied", "toy-fix"]


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ('"toy.core", "Thing.gone"', "toy.core has no Thing.gone"),
        ('"toy.other", "gone"', "toy.other has no gone"),
        ('"toy.other", "constant"', "no longer a function"),
        ('"toy.other", "changed"', "takes (b, a), where (a, b) was expected"),
    ],
)
def test_a_moved_target_rolls_the_whole_patch_back(toy, target, reason):
    toy.write("toy/other.py", "constant = 1\ndef changed(b, a): pass")
    toy.append("shimkit/patches/toy/fix.py", f"PATCH.wraps({target})(lambda upstream, a, b: 0)")
    code = """
import importlib, toy.other
importlib.reload(toy.other)
record = shimkit.status()[1]
print(core.answer(), core.Thing.build(), hasattr(core.answer, "__wrapped__"), record.state)
print(record.reason)
"""
    finished = toy.python("-W", "always", "-c", START + code)
    assert finished.stdout.startswith("wrong wrong False failed\ntarget moved")
    assert reason in finished.stdout
    assert finished.stderr.count("ShimkitWarning: toy-fix could not be applied") == 1
    assert reason in finished.stderr
    strict = toy.python("-c", START + code, check=False, SHIMKIT_STRICT="yes")
    assert strict.returncode == 1
    assert "shimkit.ShimkitWarning: toy-fix" in strict.stderr


def test_a_target_whose_module_is_gone_is_reported(toy):
    toy.append("shimkit/patches/toy/fix.py", 'PATCH.wraps("toy.gone", "f")(mend)')
    finished = toy.python("-c", START + "print(core.answer(), shimkit.status()[1].state)")
    assert finished.stdout.split() == ["wrong", "failed"]
    assert "there is no module toy.gone" in finished.stderr


def test_an_optional_target_may_be_missing(toy):
    toy.append("shimkit/patches/toy/fix.py", 'PATCH.wraps("toy.core", "gone", optional=True)(mend)')
    assert toy.output(START + "print(core.answer())") == ["wrong+fix"]
