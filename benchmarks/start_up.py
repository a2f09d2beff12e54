"""CPU time of a start, against a Python that does not have shimkit installed."""

import sys
import tempfile
import venv
from pathlib import Path
from subprocess import check_call

from measure import process_cost, ratio, report
from shimkit.patches import LIBRARIES

PACKAGES = [package for library in LIBRARIES for package in library.packages]
WRAPT_HOOKS = f"import wrapt\nfor name in {PACKAGES}: wrapt.register_post_import_hook(print, name)"


def python_with(folder: Path, *requirements: str) -> str:
    venv.create(folder, symlinks=True)
    python = str(folder / "bin/python")
    check_call([sys.executable, "-m", "pip", "--python", python, "install", "-q", *requirements])
    return python


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bare = python_with(Path(scratch, "a"), "wrapt", "packaging")
        installed = python_with(Path(scratch, "b"), str(Path(__file__).parents[1]))
        others = python_with(Path(scratch, "c"), "wrapt", "opentelemetry-instrumentation")
        for measure, python, code, rounds, goal in [
            ("shimkit installed but idle", installed, "pass", 1000, "<= 1.02"),
            ("import shimkit", installed, "import shimkit", 500, "<= 1.3"),
            ("arming the same packages through wrapt's hooks", others, WRAPT_HOOKS, 40, ""),
            (
                "importing OpenTelemetry's instrumentor base",
                others,
                "import opentelemetry.instrumentation.instrumentor",
                40,
                "",
            ),
        ]:
            costs = process_cost([python, "-c", code]), process_cost([bare, "-c", "pass"])
            report(f"Start: {measure}", ratio(*costs, rounds), goal)


if __name__ == "__main__":
    main()
