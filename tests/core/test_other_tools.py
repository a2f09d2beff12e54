"""Tracers, mocks and other patchers work on the same functions as shimkit."""

import pytest

START = """
import functools, inspect, pickle, shimkit, wrapt
from toy import core
def state():
    return shimkit.status()[1].state
"""
TRACER = """
class Sub(core.Thing): pass
def trace(wrapped, instance, args, kwargs):
    print(getattr(instance, "__name__", type(instance).__name__), len(args))
    return wrapped(*args, **kwargs)
def start_tracing():
    for name in ["answer", "Thing.method", "Thing.build", "Thing.helper"]:
        wrapt.wrap_function_wrapper(core, name, trace)
def call_each():
    print(*{core.answer(1), Sub().method(1), Sub.method(Sub(), 1), Sub.build(), Sub().helper()})
"""
TRACED = ["NoneType", "1", "Sub", "1", "Sub", "1", "Sub", "0", "NoneType", "0"]


@pytest.mark.parametrize("first", ["the tracer", "shimkit"])
def test_a_tracer_sees_the_same_instance_and_arguments_as_without_shimkit(toy, first):
    code = """
start_tracing()
for call in [shimkit.enable, shimkit.disable, shimkit.enable]:
    call("toy-fix")
    call_each()
    print(state())
"""
    off = "all" if first == "the tracer" else ""
    on = [*TRACED, "wrong+fix", "applied"]
    expected = [*on, *TRACED, "wrong", "disabled", *on]
    assert toy.output(START + TRACER + code, SHIMKIT_DISABLE=off) == expected


def test_over_a_tracer_a_plain_function_is_installed_and_the_tracer_comes_back(toy):
    code = """
start_tracing()
before = dict(vars(core.Thing))
shimkit.enable("toy-fix")
print(type(vars(core.Thing)["method"]).__name__, type(vars(core.Thing)["build"]).__name__)
print(pickle.loads(pickle.dumps(core.Thing.method)) is core.Thing.method)
shimkit.disable("toy-fix")
print(all(vars(core.Thing)[name] is before[name] for name in before))
"""
    words = toy.output(START + TRACER + code, SHIMKIT_DISABLE="all")
    assert words == ["function", "classmethod", "True", "True"]


def test_a_tracer_on_the_base_class_of_a_wrapped_method(toy):
    toy.append("toy/core.py", "class Middle(Thing): pass")
    path = toy.folder / "shimkit/patches/toy/fix.py"
    path.write_text(path.read_text().replace('"Thing.', '"Middle.'))
    code = TRACER.replace("core.Thing)", "core.Middle)") + "start_tracing(); call_each()"
    assert toy.output(START + code) == [*TRACED, "wrong+fix"]


@pytest.mark.parametrize("owner", ["Sub", "core.Thing", "thing"])
def test_a_tracer_under_a_temporary_wrapper(toy, owner):
    code = f"""
from shimkit.patching import temporarily
start_tracing()
thing = Sub()
with temporarily({owner}, "method", lambda upstream, *args: upstream(*args) + "+temp"):
    print(thing.method(1))
"""
    assert toy.output(START + TRACER + code) == ["Sub", "1", "wrong+fix+temp"]


REMOVALS = {
    "puts upstream's back": "core.Thing.method = upstream",
    "wraps upstream's": "core.Thing.method = wrapt.FunctionWrapper(upstream, lambda f, *_: f())",
    "writes its own": "core.Thing.method = lambda self: 'wrong'",
}


@pytest.mark.parametrize("removal", REMOVALS)
def test_status_notices_a_removed_wrapper_and_enable_mends_it(toy, removal):
    code = f"""
upstream = inspect.unwrap(core.Thing.method)
{REMOVALS[removal]}
print(state(), "toy.core.Thing.method" in shimkit.status()[1].reason)
shimkit.enable("toy-fix")
print(state(), core.Thing().method(), core.answer())
"""
    assert toy.output(START + code) == ["failed", "True", "applied", "wrong+fix", "wrong+fix"]


def test_a_wrapper_that_is_set_aside_and_put_back(toy):
    code = """
ours = core.Thing.method
core.Thing.method = inspect.unwrap(ours)
print(state())
core.Thing.method = ours
print(state(), core.Thing().method())
"""
    assert toy.output(START + code) == ["failed", "applied", "wrong+fix"]


def test_a_patch_that_is_enabled_after_a_removal_is_really_applied(toy):
    code = """
core.Thing.method = lambda self: "theirs"
shimkit.enable("toy-extra")
print(core.Thing().method(), *(record.state for record in shimkit.status()))
shimkit.disable("all")
print(core.Thing().method())
"""
    assert toy.output(START + code) == ["theirs+extra", "applied", "failed", "theirs"]


def test_a_deleted_function(toy):
    code = "del core.Thing.method; print(state()); shimkit.disable('all'); print(state())"
    assert toy.output(START + code) == ["failed", "disabled"]


@pytest.mark.parametrize("decorate", ["functools.wraps(ours)", ""])
def test_a_wrapper_around_ours_is_no_removal(toy, decorate):
    code = f"""
ours = core.Thing.method
core.Thing.method = {decorate}(lambda self: ours(self) + "+theirs")
shimkit.enable("toy-fix")
print(state(), core.Thing().method())
"""
    assert toy.output(START + code) == ["applied", "wrong+fix+theirs"]


def test_a_wrapper_around_our_bound_classmethod_is_no_removal(toy):
    code = """
ours = core.Thing.build
core.Thing.build = staticmethod(functools.wraps(ours)(lambda: ours() + "+theirs"))
print(state(), core.Thing.build())
"""
    assert toy.output(START + code) == ["applied", "wrong+fix+theirs"]


def test_a_reload_is_no_removal(toy):
    code = "import importlib; importlib.reload(core); print(state(), core.answer())"
    assert toy.output(START + code) == ["applied", "wrong+fix"]


def test_a_pack_for_a_module_that_wrapt_imports(toy):
    pack = """
        from shimkit.patching import Patch
        NAME = Patch("team-name", symptom="", cause="", cure="")
        NAME.wraps("socket", "getfqdn")(lambda upstream, name="": "mended")
    """
    toy.write("team.py", pack)
    code = "import shimkit, socket, asyncio; print(socket.getfqdn.__wrapped__.__name__)"
    assert toy.output(code, SHIMKIT_PACKS="team") == ["getfqdn"]
