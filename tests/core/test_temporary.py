import contextlib
import gc
import itertools
import json
import operator
import weakref

import pytest

from shimkit.patching import temporarily
from support.patches import left_in_other_packages


class Loader:
    def __init__(self):
        self.slice_fn = str.upper

    def __iter__(self):
        return "rows"

    @classmethod
    def build(cls):
        return cls.__name__

    @staticmethod
    def helper():
        return "helper"


class SubLoader(Loader):
    pass


def adding(word):
    return lambda upstream, *args, **kwargs: f"{upstream(*args, **kwargs)}+{word}"


def test_one_instance_is_wrapped_and_left_as_it_was():
    loader, other = Loader(), Loader()
    before = dict(vars(loader))
    with temporarily(loader, "__iter__", adding("a")), temporarily(loader, "slice_fn", adding("b")):
        assert (loader.__iter__(), loader.slice_fn("x")) == ("rows+a", "X+b")
        assert (other.__iter__(), other.slice_fn("x")) == ("rows", "X")
    assert vars(loader) == before


@pytest.mark.parametrize("owner", [Loader, SubLoader])
@pytest.mark.parametrize("name", ["__iter__", "build", "helper"])
def test_a_class_is_wrapped_and_left_as_it_was(owner, name):
    before, answer = dict(vars(owner)), getattr(SubLoader(), name)()
    with temporarily(owner, name, adding("a")):
        assert getattr(SubLoader(), name)() == f"{answer}+a"
    assert vars(owner) == before


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_blocks_nest_and_end_in_any_order(order):
    loader = Loader()
    blocks = {word: contextlib.ExitStack() for word in "abc"}
    for word, block in blocks.items():
        block.enter_context(temporarily(loader, "__iter__", adding(word)))
    for word in order:
        assert loader.__iter__() == "+".join(["rows", *blocks])
        blocks.pop(word).close()
    assert vars(loader) == vars(Loader())


def test_once_comes_off_as_the_first_call_begins():
    loader = Loader()

    def look(upstream):
        return upstream(), list(vars(loader))

    with temporarily(loader, "__iter__", look, once=True):
        assert loader.__iter__() == ("rows", ["slice_fn"])
        assert loader.__iter__() == "rows"


def test_once_under_another_block():
    loader = Loader()
    with temporarily(loader, "__iter__", adding("a"), once=True):
        with temporarily(loader, "__iter__", adding("b")):
            assert [loader.__iter__(), loader.__iter__()] == ["rows+a+b", "rows+b"]
        assert vars(loader) == vars(Loader())


def test_an_error_ends_the_block():
    loader = Loader()
    with pytest.raises(KeyError), temporarily(loader, "__iter__", adding("a")):
        raise KeyError
    assert vars(loader) == vars(Loader())


def test_what_the_program_assigns_meanwhile_stays():
    loader = Loader()
    with temporarily(loader, "slice_fn", adding("a")):
        loader.slice_fn = str.lower
    assert loader.slice_fn is str.lower


@pytest.mark.parametrize("is_inherited", [False, True])
@pytest.mark.parametrize("getter", [lambda self: self.rows, operator.attrgetter("rows")])
def test_a_read_only_property(getter, is_inherited):
    class Base:
        rows = "rows"
        size = property(getter, doc="Its size.")

    class Sub(Base):
        pass

    owner = Sub if is_inherited else Base
    before = dict(vars(owner))
    with temporarily(owner, "size", adding("a")), temporarily(owner, "size", adding("b")):
        assert Sub().size == "rows+a+b"
        assert (type(owner.size), owner.size.__doc__) == (property, "Its size.")
        with pytest.raises(AttributeError):
            Sub().size = 1
    assert vars(owner) == before


def test_a_property_keeps_its_setter():
    class Box:
        size = property(lambda self: self.kept, lambda self, value: setattr(self, "kept", value))

    with temporarily(Box, "size", adding("a")):
        box = Box()
        box.size = "set"
        assert box.size == "set+a"


def test_a_patch_on_a_property_is_reported_and_comes_off(toy):
    toy.append("toy/core.py", "Thing.size = property(lambda self: 'size')")
    toy.append(
        "shimkit/patches/toy/fix.py",
        "PATCH.wraps('toy.core', 'Thing.size')(lambda upstream, self: upstream(self) + '+fix')",
    )
    code = """
        import shimkit
        from toy.core import Thing
        print(Thing().size, *[each.state for each in shimkit.status() if each.id == "toy-fix"])
        shimkit.disable("all")
        print(Thing().size, hasattr(Thing.size.fget, "__wrapped__"))
    """
    assert toy.output(code) == ["size+fix", "applied", "size", "False"]


def test_an_object_with_slots():
    class Slotted:
        __slots__ = ("slice_fn",)

    owner = Slotted()
    owner.slice_fn = str.upper
    with temporarily(owner, "slice_fn", adding("a")):
        assert owner.slice_fn("x") == "X+a"
    assert owner.slice_fn is str.upper


@pytest.mark.parametrize("once", [False, True])
def test_the_owner_is_freed_without_a_collection(once):
    """A loader that lingers keeps its worker processes."""
    loader = Loader()
    alive = weakref.ref(loader)
    gc.disable()
    try:
        with temporarily(loader, "__iter__", adding("a"), once=once):
            loader.__iter__()
        del loader
        assert alive() is None
    finally:
        gc.enable()


def test_the_search_that_ends_each_test_run_finds_a_wrapper():
    with temporarily(json.JSONEncoder, "encode", adding("a")):
        assert "json.encoder.JSONEncoder.encode" in left_in_other_packages()
    assert "json.encoder.JSONEncoder.encode" not in left_in_other_packages()


def test_it_comes_off_with_its_patch(toy):
    code = """
        import shimkit
        from shimkit.patches.toy.fix import PATCH
        from shimkit.patching import temporarily
        from toy import core
        thing = core.Thing()
        with temporarily(thing, "method", lambda upstream: upstream() + "+temp", patch=PATCH):
            print(thing.method())
            shimkit.disable("all")
            print(thing.method(), vars(thing))
    """
    assert toy.output(code) == ["wrong+fix+temp", "wrong", "{}"]
