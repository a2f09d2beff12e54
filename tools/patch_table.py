"""Rewrites the tables in docs/patches.md from the patches' declarations."""

from pathlib import Path

from shimkit._core.patch import Patch
from shimkit._core.registry import REGISTRY

PAGE = Path(__file__).parents[1] / "docs/patches.md"
START, END = "<!-- patch tables: start -->\n", "<!-- patch tables: end -->"
HEADING = ["| Patch | Without it | Releases | Fixed upstream in |", "| --- | --- | --- | --- |"]


def row(patch: Patch) -> str:
    notes = ["opt-in"] * patch.opt_in + [f"in `{patch.group}`"] * bool(patch.group)
    notes += ["warns only"] * patch.warns_only
    notes += [f"requires `{required}`" for required in patch.requires]
    name = f"`{patch.id}`" + (f" ({', '.join(notes)})" if notes else "")
    fixed = patch.window.fixed or "not fixed"
    link = f"[{fixed}]({patch.upstream})" if patch.upstream else fixed
    return f"| {name} | {patch.symptom} | {patch.window} | {link} |"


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
