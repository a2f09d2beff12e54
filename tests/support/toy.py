"""A toy library, and a copy of shimkit that knows only it. For testing the core alone."""

import shutil
import sys
import textwrap
from pathlib import Path

import shimkit
from support.processes import run

CORE = """
def answer(number=0):
    return "wrong"

class Thing:
    def method(self, number=0):
        return "wrong"

    @classmethod
    def build(cls):
        return "wrong"

    @staticmethod
    def helper():
        return "wrong"
"""

PATCH = """
from shimkit.patching import Patch, Seen, Window

PATCH = Patch("toy-{name}", symptom="Wrong.", cause="A slip.", cure="Right.", {options})

@PATCH.wraps("toy.core", "answer")
@PATCH.wraps("toy.core", "Thing.method")
@PATCH.wraps("toy.core", "Thing.build")
@PATCH.wraps("toy.core", "Thing.helper")
def mend(upstream, *args, **kwargs):
    return upstream(*args, **kwargs) + "+{name}"

@PATCH.reproducer
def reproduce():
    from toy import core
    return Seen("{name}" not in core.answer() and "wrong" in core.answer(), core.answer())
"""


class Toy:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(
            Path(shimkit.__file__).parent,
            folder / "shimkit",
            ignore=lambda parent, names: [
                name
                for name in names
                if name == "__pycache__" or (parent.endswith("patches") and name[0] != "_")
            ],
        )
        self.append("shimkit/patches/__init__.py", 'LIBRARIES[:] = [Library("toy", tested="2.0")]')
        self.write("shimkit/patches/toy/__init__.py", "")
        self.patch("fix", 'window=Window("1.0", "1.9", fixed="2.0")')
        self.patch("extra", 'window=Window("1.0"), opt_in=True')
        self.release("1.5")
        self.write("toy/core.py", CORE)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def append(self, name, text):
        self.write(name, (self.folder / name).read_text() + "\n" + textwrap.dedent(text))

    def patch(self, name, options):
        self.write(f"shimkit/patches/toy/{name}.py", PATCH.format(name=name, options=options))

    def release(self, version):
        self.write("toy/__init__.py", f"__version__ = {version!r}" if version else "")

    def variables(self, **variables):
        # No bytecode: a test may rewrite a file within the second.
        return {"PYTHONPATH": str(self.folder), "PYTHONDONTWRITEBYTECODE": "1"} | variables

    def python(self, *words, check=True, input=None, **variables):
        return run(
            sys.executable, *words, env=self.variables(**variables), check=check, input=input
        )

    def output(self, code, **variables):
        """Run `code`, which must not complain, and return the words that it prints."""
        finished = self.python("-c", code, **variables)
        assert finished.stderr == "", finished.stderr
        return finished.stdout.split()

    def cli(self, *words, **options):
        return self.python("-m", "shimkit", *words, **options)
