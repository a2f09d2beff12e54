"""Rewrites the tables in docs/patches.md from the patches' declarations."""

from pathlib import Path

from shimkit._core.patch import Patch
from shimkit._core.registry import REGISTRY

PAGE = Path(__file__).parents[1] / "docs/patches.md"
START, END = "<!-- patch tables: start -->\n", "<!-- patch tables: end -->"
HEADING = ["| Patch | Without it | Releases |", "|---|---|---|"]


def row(patch: Patch) -> str:
    notes = ["opt-in"] * patch.opt_in + [f"in `{patch.group}`"] * bool(patch.group)
    notes += ["warns only"] * patch.warns_only
    name = f"[`{patch.id}`]({patch.upstream})" if patch.upstream else f"`{patch.id}`"
    name += f" ({', '.join(notes)})" if notes else ""
    releases = str(patch.window).replace(" and later", "+")
    fixed = f"; fixed in {patch.window.fixed}" if patch.window.fixed else ""
    return f"| {name} | {patch.symptom} | {releases}{fixed} |"


def tables() -> str:
    lines = []
    for library in REGISTRY.catalogue.libraries:
        lines += ["", f"## {library.name}", "", f"Tested up to {library.tested}.", "", *HEADING]
        lines += map(row, REGISTRY.patches_of(library))
    return "\n".join(lines) + "\n\n"


def updated(page: str) -> str:
    return page[: page.index(START)] + START + tables() + page[page.index(END) :]


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
