"""Patch ids. They are read off the file names, so checking a variable loads no patch."""

import os

from shimkit._core.libraries import LIBRARIES
from shimkit.patches import RETIRED

_modules: dict[str, dict[str, str]] = {}


def patch_modules(library: str) -> dict[str, str]:
    """Map each id of a library to its module: `a-b-c` lives in `patches/a/b_c.py`."""
    if library not in _modules:
        folder = os.path.join(os.path.dirname(os.path.dirname(__file__)), "patches", library)
        names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
        stems = [name[:-3] for name in names if name.endswith(".py") and name[0].isalpha()]
        _modules[library] = {
            f"{library}-{stem}".replace("_", "-"): f"shimkit.patches.{library}.{stem}"
            for stem in stems
        }
    return _modules[library]


def known_ids() -> set[str]:
    """Return every id that was ever released."""
    return set(RETIRED).union(*(patch_modules(library.name) for library in LIBRARIES))


def matching_ids(item: str) -> set[str]:
    if item == "all":
        return known_ids()
    if item == "exact-resume":
        from shimkit._core.patch import all_patches

        return {patch.id for patch in all_patches() if patch.group == item}
    if "*" not in item and "?" not in item:
        return known_ids() & {item}
    import fnmatch

    return set(fnmatch.filter(known_ids(), item))


def unknown_id_message(item: str) -> str:
    import difflib

    ids = sorted(known_ids())
    if matching_ids(f"{item}-*"):
        nearest = f"{item}-*"
    else:
        containing = [patch_id for patch_id in ids if item in patch_id]
        nearest = difflib.get_close_matches(item, containing or [*ids, "all"], n=1, cutoff=0)[0]
    return f"no patch matches {item!r}; did you mean {nearest!r}?"
