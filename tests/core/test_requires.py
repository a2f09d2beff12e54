import pytest

JOB = """
import shimkit
from shimkit.patching import is_applied
from toy import core
def show():
    print(core.answer(), shimkit.status()[0].state, is_applied("toy-extra"))
"""


@pytest.fixture
def toy(toy):
    toy.patch("extra", 'requires=("toy-fix",)')
    return toy


def test_a_patch_comes_and_goes_with_the_one_that_it_requires(toy):
    code = JOB + "show(); shimkit.disable('toy-fix'); show(); shimkit.enable('toy-fix'); show()"
    on, off = ["wrong+fix+extra", "applied", "True"], ["wrong", "disabled", "False"]
    assert toy.output(code) == [*on, *off, *on]
