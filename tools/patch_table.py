"""Rewrites the README's table of patches from their declarations."""

from pathlib import Path

from shimkit._core.registry import REGISTRY

README = Path(__file__).parents[1] / "README.md"
START, END = "<!-- patch table: start -->\n", "<!-- patch table: end -->"


def table() -> str:
    lines = ["| Patch | Without it | Releases | Fixed upstream in |", "| --- | --- | --- | --- |"]
    for patch in REGISTRY.all_patches():
        name = f"`{patch.id}`" + (" (opt-in)" if patch.opt_in else "")
        fixed = patch.window.fixed or "not fixed"
        link = f"[{fixed}]({patch.upstream})" if patch.upstream else fixed
        lines.append(f"| {name} | {patch.symptom} | {patch.window} | {link} |")
    return "\n".join(lines) + "\n"


def updated(readme: str) -> str:
    return readme[: readme.index(START)] + START + table() + readme[readme.index(END) :]


if __name__ == "__main__":
    README.write_text(updated(README.read_text()))
