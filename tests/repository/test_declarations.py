"""The tox matrix, the README and the layout agree with what the patches declare."""

import ast
import configparser
import json
import re
import runpy
from pathlib import Path

import pytest

import shimkit
from shimkit._core.registry import REGISTRY
from support.docs import assert_examples_run, examples_in
from support.patches import PATCHES

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def matrix():
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(ROOT / "tox.ini")
    (label,) = [line for line in tox["tox"]["labels"].splitlines() if line.startswith("matrix")]
    groups = re.findall(r"(\w+)-\{(.*?)\}", label)
    return {
        f"{library}-{release}" for library, releases in groups for release in releases.split(",")
    }


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_the_matrix_has_each_edge_of_the_window(patch):
    library, window = patch.library, patch.window
    edges = {window.first, window.last or library.tested, window.fixed} - {""}
    assert {f"{library.name}-{edge}" for edge in edges} - matrix() == set()
    for edge in edges:
        pin = rf"{library.name}(\[\w+\])?=={re.escape(edge)}\b"
        assert re.search(pin, (ROOT / "tox.ini").read_text()), f"tox.ini does not install {edge}"


def test_the_tables_of_patches_are_current():
    tool = runpy.run_path(str(ROOT / "tools/patch_table.py"))
    page = (ROOT / "docs/patches.md").read_text()
    assert page == tool["updated"](page), "run: tox run -e table"


def test_ci_calls_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*tox -p 2$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command.replace(" && ", "\n") in (ROOT / ".ci/run").read_text()


def test_the_docs_show_the_start_up_line_as_it_is():
    assert (ROOT / "shimkit.pth").read_text() in (ROOT / "docs/how-it-works.md").read_text()


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            assert not anchor or anchor in anchors_in(linked), f"{page.name}: {target}#{anchor}"


def test_the_messages_that_the_manual_quotes_are_in_the_source():
    trees = [ast.parse(path.read_text()) for path in Path(shimkit.__file__).parent.rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    said = "\n".join(str(node.value) for node in nodes)
    cells = re.findall(
        r'^\| (".*?") \|', (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE
    )
    phrases = re.findall(r'"(.*?)"', " ".join(cells))
    assert phrases
    assert [phrase for phrase in phrases if phrase not in said] == []


def test_the_manual_names_only_patches_that_exist():
    libraries = "|".join(library.name for library in REGISTRY.libraries())
    for page in PAGES:
        for name in re.findall(rf"`((?:{libraries})-[a-z*][a-z*-]*)`", page.read_text()):
            assert REGISTRY.knows(name) or name in (ROOT / "tox.ini").read_text(), (page.name, name)


def test_each_page_with_examples_has_a_test_that_runs_them():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    for page in PAGES:
        name = page.relative_to(ROOT).as_posix()
        assert not examples_in(name) or f'"{name}"' in tests, name


@pytest.mark.parametrize("page", ["docs/reference.md", "docs/patches.md", "docs/how-it-works.md"])
def test_the_examples_that_need_no_library(page):
    assert_examples_run(page)


def test_no_released_id_is_forgotten():
    assert (
        set(Path(__file__).with_name("released_ids.txt").read_text().split())
        <= REGISTRY.known_ids()
    )


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_a_patch_is_complete_and_named_after_its_file(patch):
    assert patch.reproduce.__module__ == "shimkit.patches." + patch.id.replace("-", ".", 1).replace(
        "-", "_"
    )
    assert patch.targets
    assert patch.topic
    assert patch.group in ("", *REGISTRY.catalogue.groups)
    assert patch.opt_in or not patch.group
    for target in patch.targets:
        assert {*target.outside, *target.inside} <= REGISTRY.known_ids()
    assert bool(patch.window.last) >= bool(patch.window.fixed)


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_a_required_patch_is_there_on_every_release_that_needs_it(patch):
    for required in map(PATCHES.__getitem__, patch.requires):
        assert required not in (patch, *REGISTRY.dependants_of(patch.id))
        if required.library is patch.library:
            for release in (patch.window.first, patch.window.last or patch.library.tested):
                assert required.window.place(release, patch.library.tested) == "inside"


def test_the_manuals_patch_works_as_one_of_ours_and_retires(toy):
    _, code, _ = examples_in("docs/packs.md")[0]
    code = code.replace("ourteam", "toy").replace("statistics", "toy.stats")
    toy.write(
        "toy/stats.py",
        "StatisticsError = ZeroDivisionError\ndef mean(data): return sum(data) / len(data)",
    )
    toy.write("shimkit/patches/toy/empty_mean.py", code)
    (result,) = json.loads(toy.cli("check", "toy-empty-mean", "--json").stdout)
    assert result["verdict"] == "fixed"
    (toy.folder / "shimkit/patches/toy/empty_mean.py").unlink()
    toy.append("shimkit/patches/__init__.py", 'RETIRED["toy-empty-mean"] = "Fixed in toy 2.0."')
    assert toy.output("import shimkit", SHIMKIT_DISABLE="toy-empty-mean") == []


@pytest.mark.parametrize(
    ("core", "finding"),
    [
        ("def answer(): return 'right'", "fixed upstream: close this window"),
        ("def answer(): return 'wrong'\ndel Thing", "target moved: toy.core has no Thing"),
        ("", "still needed: test this release in the matrix"),
    ],
)
def test_the_upstream_report(toy, core, finding):
    toy.release("3.0")
    toy.append("toy/core.py", core)
    (toy.folder / "shimkit/patches/toy/fix.py").unlink()
    finished = toy.python(ROOT / "tools/upstream.py", check=False)
    assert finished.stdout.startswith(f"toy-extra on 3.0: {finding}")
    assert finished.returncode == bool(core)
