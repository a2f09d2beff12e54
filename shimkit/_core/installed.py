"""Finds the copy of a package that is, or would be, imported, and its version. Imports neither."""

import importlib.util
import json
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from shimkit._core.rebinding import namespace_of
from shimkit._core.registry import REGISTRY, Library

_ASSIGNMENT = re.compile(r"""^__version__\s*(?::\s*str\s*)?=\s*["']([^"']+)["']""", re.MULTILINE)


class Installed(NamedTuple):
    package: str
    version: str | None
    folder: Path | None  # None for what is not an ordinary package.

    def has_module(self, name: str) -> bool:
        if self.folder is None or name in sys.modules or name == self.package:
            return True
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
    if not library.tested and (origin is None or Path(origin).stem != "__init__"):
        return _find_bare_module(package, namespace)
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
    targets = [name for patch in REGISTRY.patches_of(library) for name in patch.modules]
    own = [name for name in targets if name.partition(".")[0] == package]
    return copy if copy.version or not library.tested or any(map(copy.has_module, own)) else None


def _find_bare_module(name: str, namespace: dict[str, object]) -> Installed | None:
    """A pack may also patch a single module, a built-in one or a namespace package."""
    if not namespace and importlib.util.find_spec(name) is None:
        return None
    stated = namespace.get("__version__")
    if not isinstance(stated, str):
        from importlib import metadata

        stated = next((each.version for each in metadata.distributions(name=name)), None)
    return Installed(name, stated, None)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""


def _version_in_metadata(package: str, folder: Path) -> str | None:
    try:
        return _search_metadata(package, folder)
    except Exception:  # noqa: BLE001 - damaged metadata, of any package, only hides the version
        return None


def _search_metadata(package: str, folder: Path) -> str | None:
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
