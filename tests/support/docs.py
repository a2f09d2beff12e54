"""Runs the examples in the manual.

A `python` block is a whole script, and a `text` block straight after it is what it prints. If its
first line is a comment with a file name, such as `# train.py`, it is only saved under that name,
for later blocks. A `console` block is a shell session: commands after `$ `, and their output. In
any output, a line of `...` stands for any lines. Fragments are fenced `py` or `sh`.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

from support.processes import run

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(
    r"^```(python|console)\n(.*?)^```\n(?:\s*^```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE
)


def examples_in(page):
    return _BLOCK.findall((ROOT / page).read_text())


def assert_examples_run(page):
    """Run a page's examples in order, in one scratch folder."""
    examples = examples_in(page)
    assert examples, f"{page} has no example"
    with tempfile.TemporaryDirectory() as folder:
        for kind, code, printed in examples:
            if kind == "console":
                for command, output in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", code, re.M):
                    assert_matches(_shell(command, folder), output)
            elif name := re.match(r"# ([\w/]+\.py)\n", code):
                Path(folder, name[1]).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name[1]).write_text(code)
            else:
                Path(folder, "example.py").write_text(code)
                output = run(sys.executable, "example.py", cwd=folder, timeout=600).stdout
                if printed:
                    assert_matches(output, printed)


def _shell(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    finished = run("sh", "-c", command, env={"PATH": path}, cwd=folder, check=False, timeout=600)
    assert "Traceback" not in finished.stderr, finished.stderr
    return finished.stdout


def assert_matches(output, shown):
    lines = [line.rstrip() for line in shown.strip("\n").splitlines()]
    pattern = "".join(r"(?:.*\n)*" if line == "..." else re.escape(line) + "\n" for line in lines)
    got = "".join(line.rstrip() + "\n" for line in output.strip("\n").splitlines())
    assert re.fullmatch(pattern, got), f"the manual shows:\n{shown}\nbut it prints:\n{output}"
