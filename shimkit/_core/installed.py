"""Finds the copy of a package that is, or would be, imported, and its version. Imports neither."""

import importlib.util
import json
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from shimkit._core.libraries import Library
from shimkit._core.patch import patches_of
from shimkit._core.rebinding import namespace_of

_ASSIGNMENT = re.compile(r"""^__version__\s*(?::\s*str\s*)?=\s*["']([^"']+)["']""", re.MULTILINE)


class Installed(NamedTuple):
    package: str
    version: str | None
    folder: Path

    def has_module(self, name: str) -> bool:
        *parents, last = name.split(".")[1:]
        return PathFinder.find_spec(last, [str(self.folder.joinpath(*parents))]) is not None


def find_copy(library: Library, package: str) -> Installed | None:
    """Return None if `package` is absent, and a version of None if nothing states one."""
    namespace = namespace_of(sys.modules.get(package))
    origin = namespace.get("__file__")
    if origin is None:
        try:
            spec = importlib.util.find_spec(package)
        except (ImportError, ValueError):
            return None
        origin = spec.origin if spec else None
    # A data folder called `datasets`, or a script called `verl.py`, is not the library.
    if origin is None or Path(origin).stem != "__init__":
        return None
    folder = Path(origin).parent
    if library.version_file:
        stated = _read(folder / library.version_file).strip()
    elif isinstance(namespace.get("__version__"), str):
        stated = namespace["__version__"]
    else:
        match = _ASSIGNMENT.search(_read(Path(origin)))
        stated = match[1] if match else ""
    copy = Installed(package, stated or _version_in_metadata(package, folder), folder)
    # Nor is the user's own package of that name.
    targets = (target.module for patch in patches_of(library) for target in patch.targets)
    return copy if copy.version or any(map(copy.has_module, targets)) else None


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""


def _version_in_metadata(package: str, folder: Path) -> str | None:
    """Trust only metadata that belongs to `folder`: another copy may be on the path too."""
    from importlib import metadata

    for distribution in metadata.distributions(name=package, path=[str(folder.parent)]):
        return distribution.version
    # One distribution can ship a second package under another name.
    for distribution in metadata.distributions(path=[str(folder.parent)]):
        if f"\n{package}/__init__.py," in "\n" + (distribution.read_text("RECORD") or ""):
            return distribution.version
    checkouts = {parent.as_uri() for parent in folder.resolve().parents[:2]}
    for distribution in metadata.distributions(name=package):
        source = json.loads(distribution.read_text("direct_url.json") or "{}")
        if source.get("dir_info", {}).get("editable") and source.get("url") in checkouts:
            return distribution.version
    return None
