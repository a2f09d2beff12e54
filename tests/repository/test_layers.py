"""Each folder imports only from the layers below it, and nothing imports in a circle."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import pytest

import shimkit
from shimkit._core.registry import REGISTRY
from shimkit.patches import LIBRARIES
from support.processes import run

PACKAGE = Path(shimkit.__file__).parent
LAYERS = [
    "_core",
    "_rigs",
    "_metrics",
    "_state",
    "_streams",
    "_loaders",
    "_shards",
    "patching",
    "patches",
    "_verify",
    "_inspect",
    "",
    "cli",
    "__main__",
]
NAMES = {library.name for library in LIBRARIES}
FILES = {
    ".".join(["shimkit", *path.relative_to(PACKAGE).with_suffix("").parts]).removesuffix(
        ".__init__"
    ): path
    for path in PACKAGE.rglob("*.py")
}


def layer_of(module):
    return [*module.split("."), ""][1]


def imports_in(node):
    """Yield each module of ours that is imported when the code runs, also inside functions."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names if alias.name in FILES)
    elif isinstance(node, ast.ImportFrom) and node.module in FILES:
        names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (name if name in FILES else node.module for name in names)
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child)


IMPORTS = {module: set(imports_in(ast.parse(path.read_text()))) for module, path in FILES.items()}


def test_imports_only_go_down():
    upward = [
        (module, imported)
        for module, all_imported in IMPORTS.items()
        for imported in all_imported
        if LAYERS.index(layer_of(imported)) > LAYERS.index(layer_of(module))
    ]
    assert upward == []


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)


@pytest.mark.parametrize("module", [name for name in FILES if name.startswith("shimkit.patches.")])
def test_a_patch_uses_the_public_module_and_no_other_librarys_patch(module):
    assert {name for name in IMPORTS[module] if layer_of(name) == "_core"} <= {
        "shimkit._core.errors"
    }
    folders = {name.split(".")[2] for name in IMPORTS[module] if layer_of(name) == "patches"}
    assert folders <= {module.split(".")[2]}


def test_nothing_imports_a_patch_file():
    """Shared code goes in a file that starts with `_`; `requires` and `is_applied` take ids."""
    is_patch_file = re.compile(r"shimkit\.patches\.\w+\.[a-z]").match
    importers = {module: set(filter(is_patch_file, names)) for module, names in IMPORTS.items()}
    assert {module: names for module, names in importers.items() if names} == {}


def test_every_id_that_the_code_asks_after_exists():
    source = "".join(path.read_text() for path in FILES.values())
    assert set(re.findall(r'is_applied\(\s*"(.*?)"', source)) <= REGISTRY.known_ids()


def test_the_core_and_the_commands_know_no_library():
    for module, path in FILES.items():
        if layer_of(module) in ("_core", "cli") and "verify" not in module:
            words = set(re.findall(r"[a-z]+", ast.unparse(ast.parse(path.read_text()))))
            assert not words & NAMES, module


def test_loading_every_patch_loads_no_rig_and_no_library():
    code = "import shimkit, sys; shimkit.status(); print(*sys.modules)"
    loaded = run(sys.executable, "-c", code).stdout.split()
    assert "shimkit.patches.verl.zero_loss" in loaded
    assert [
        name for name in loaded if re.match(r"shimkit\.(_rigs|_verify|_inspect|cli)", name)
    ] == []
    assert not {*NAMES, "torch", "numpy"} & set(loaded)


def test_no_code_that_a_job_runs_imports_a_rig():
    """Only a reproducer may, or a function that nothing but a reproducer calls."""
    for module, path in FILES.items():
        if layer_of(module) in ("_metrics", "_shards", "_state", "_streams", "_loaders"):
            assert not [name for name in IMPORTS[module] if layer_of(name) == "_rigs"], module
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and "wraps" in str(
                list(map(ast.unparse, node.decorator_list))
            ):
                assert "_rigs" not in map(layer_of, imports_in(node)), (module, node.name)
