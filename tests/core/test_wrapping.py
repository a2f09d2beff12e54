import types

import pytest

from shimkit._core.patch import Target
from shimkit._core.wrapping import Site

FIX = "shimkit/patches/toy/fix.py"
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

    site.add("toy-a", Target("toy", "answer", shared))
    site.add("toy-b", Target("toy", "answer", shared))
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


def test_a_wrapper_that_the_program_holds_follows_every_switch(toy):
    code = """
import pickle
held = [core.answer, core.Thing().method, core.Thing.build, core.Thing.helper]
for call in [shimkit.disable, shimkit.enable] * 2:
    call("toy-fix")
    print(*{function() for function in held})
print(pickle.loads(pickle.dumps(held[0])) is core.answer)
"""
    assert toy.output(START + code) == [*["wrong", "wrong+fix"] * 2, "True"]


def test_two_names_for_one_class_leave_nothing_behind(toy):
    toy.write("toy/alias.py", "from toy.core import Thing")
    toy.append("shimkit/patches/toy/extra.py", 'PATCH.wraps("toy.alias", "Thing.method")(mend)')
    code = """
import toy.alias
shimkit.disable("all")
print(hasattr(core.Thing.method, "__wrapped__"))
"""
    assert toy.output(START + code, SHIMKIT_ENABLE="all") == ["False"]


def test_a_patch_that_goes_off_under_a_temporary_wrapper_leaves_with_it(toy):
    code = """
from shimkit.patching import temporarily
with temporarily(core.Thing, "method", lambda upstream, self: upstream(self) + "+temp"):
    shimkit.disable("all")
    print(core.Thing().method())
print(hasattr(core.Thing.method, "__wrapped__"))
"""
    assert toy.output(START + code) == ["wrong+temp", "False"]


def test_a_function_that_a_lazy_module_serves_is_restored_at_its_home_too(toy):
    toy.write("toy/home.py", "def served(): return 'wrong'")
    toy.append("toy/core.py", "from toy import home")
    toy.append("toy/core.py", "def __getattr__(name): return getattr(home, name)")
    toy.append(FIX, 'PATCH.wraps("toy.core", "served")(mend)')
    code = """
print(core.served())
shimkit.disable("all")
print("served" in vars(core), hasattr(core.home.served, "__wrapped__"))
"""
    assert toy.output(START + code) == ["wrong+fix", "False", "False"]


def test_a_builtin_that_a_class_holds_still_gets_no_instance(toy):
    toy.append("toy/core.py", "Thing.text = repr")
    toy.append(FIX, 'PATCH.wraps("toy.core", "Thing.text")(mend)')
    assert toy.output(START + "print(core.Thing().text(1), core.Thing.text(2))") == [
        "1+fix",
        "2+fix",
    ]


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


@pytest.mark.parametrize("module", ["toy.core", "toy.gone"])
def test_one_moved_target_gives_one_warning_that_names_each_patch(toy, module):
    for name in ("fix", "extra"):
        toy.append(f"shimkit/patches/toy/{name}.py", f'PATCH.wraps("{module}", "gone")(mend)')
    stderr = toy.python("-c", START, SHIMKIT_ENABLE="toy-extra").stderr
    assert stderr.count("could not be applied") == 1
    assert "SHIMKIT_DISABLE=toy-extra,toy-fix." in stderr


def test_an_optional_target_may_be_missing(toy):
    toy.append("shimkit/patches/toy/fix.py", 'PATCH.wraps("toy.core", "gone", optional=True)(mend)')
    assert toy.output(START + "print(core.answer())") == ["wrong+fix"]


def test_optional_targets_may_lie_in_different_modules(toy):
    toy.write("toy/before.py", "")
    toy.append(FIX, 'PATCH.wraps("toy.before", "gone", optional=True)(mend)')
    assert toy.output("import shimkit, toy.before\n" + START + "print(core.answer())") == [
        "wrong+fix"
    ]


@pytest.mark.parametrize(
    ("patch", "order"), [("fix", 'outside=("toy-extra",)'), ("extra", 'inside=("toy-fix",)')]
)
def test_a_declared_order_outranks_the_alphabet(toy, patch, order):
    path = toy.folder / f"shimkit/patches/toy/{patch}.py"
    path.write_text(path.read_text().replace('"answer")', f'"answer", {order})'))
    code = START + "print(core.answer(), core.Thing.build())"
    assert toy.output(code, SHIMKIT_ENABLE="all") == ["wrong+extra+fix", "wrong+fix+extra"]


def test_orders_that_conflict_fail_the_patch_that_comes_last(toy):
    for patch, other in (("fix", "extra"), ("extra", "fix")):
        path = toy.folder / f"shimkit/patches/toy/{patch}.py"
        path.write_text(
            path.read_text().replace('"answer")', f'"answer", inside=("toy-{other}",))')
        )
    finished = toy.python("-c", START + "shimkit.enable('toy-extra'); print(core.answer())")
    assert finished.stdout == "wrong+fix\n"
    assert "declare orders that conflict" in finished.stderr


SUBCLASS = """
class Sub(Thing): pass
class Mixin(Thing):
    def method(self, number=0): return "mixin"
class Both(Sub, Mixin): pass
"""


@pytest.fixture
def inheriting(toy):
    toy.append("toy/core.py", SUBCLASS)
    path = toy.folder / "shimkit/patches/toy/extra.py"
    path.write_text(path.read_text().replace('"Thing.', '"Sub.'))
    return toy


def test_an_inherited_method_follows_its_base_class(inheriting):
    code = """
for call in [shimkit.enable, shimkit.disable, shimkit.enable]:
    call("toy-fix")
    print(core.Sub().method(), core.Sub.build(), core.Sub.helper())
print(core.Both().method())
"""
    on, off = ["wrong+fix+extra"] * 3, ["wrong+extra"] * 3
    assert inheriting.output(START + code, SHIMKIT_ENABLE="all") == [*on, *off, *on, "mixin+extra"]


def test_an_inherited_method_is_inherited_again_once_its_patch_is_off(inheriting):
    code = "print('method' in vars(core.Sub)); shimkit.disable('toy-extra')\n"
    assert inheriting.output(START + code * 2, SHIMKIT_ENABLE="all") == ["True", "False"]


def test_partials_are_followed_after_a_freeze(toy):
    code = """
        import functools, gc
        from toy.core import answer
        class Holder: pass
        holder = Holder()
        holder.held = [functools.partial(answer, number=1)]
        gc.freeze()
        frozen = gc.get_freeze_count()
        import shimkit
        print(holder.held[0](), gc.get_freeze_count() <= frozen)
    """
    assert toy.output(code) == ["wrong+fix", "True"]


def test_enable_retries_a_patch_that_failed(toy):
    toy.append(FIX, 'PATCH.wraps("toy.core", "late")(mend)')
    code = """
core.late = lambda: "late"
print(shimkit.status()[1].state)
shimkit.enable("toy-fix")
print(shimkit.status()[1].state, core.late())
"""
    assert toy.python("-c", START + code).stdout.split() == ["failed", "applied", "late+fix"]


def test_someone_elses_catch_all_wrapper_is_no_moved_target(toy):
    toy.append("toy/core.py", "def hidden(self, *args, **kwargs): return 'hidden'")
    toy.append(FIX, 'PATCH.wraps("toy.core", "hidden")(lambda upstream, self, a, b: a + b)')
    assert toy.output(START + "print(core.hidden(None, 1, 2))") == ["3"]


def test_a_probe_undoes_what_was_applied_before_it_could_run(toy):
    toy.patch("fix", 'window=Window("1.0", "1.9", fixed="2.0"), probe=lambda module: False')
    toy.release("2.0.dev0")
    toy.write("toy/early.py", "def answer(): return 'right'")
    toy.append(FIX, 'PATCH.wraps("toy.early", "answer")(mend)')
    code = "import shimkit, toy.early as e; print(e.answer()); import toy.core; print(e.answer())"
    assert toy.output(code) == ["right+fix", "right"]


def test_an_inherited_method_still_pickles(inheriting):
    code = "import pickle; print(pickle.loads(pickle.dumps(core.Sub.method)) is core.Sub.method)"
    assert inheriting.output(START + code, SHIMKIT_ENABLE="all") == ["True"]


def test_async_and_cached_functions_stay_what_they_are(toy):
    toy.append("toy/core.py", "import functools\ncached = functools.cache(lambda: 'cached')")
    toy.append("toy/core.py", "async def fetch(): return 'fetched'")
    toy.append(FIX, 'PATCH.wraps("toy.core", "cached")(mend)')
    toy.append(FIX, "async def later(upstream): return await upstream() + '+fix'")
    toy.append(FIX, 'PATCH.wraps("toy.core", "fetch")(later)')
    code = """
import asyncio, inspect
print(inspect.iscoroutinefunction(core.fetch), asyncio.run(core.fetch()))
print(core.cached(), core.cached.cache_info().currsize, core.cached.cache_clear())
"""
    assert toy.output(START + code) == ["True", "fetched+fix", "cached+fix", "1", "None"]
