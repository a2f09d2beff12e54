"""Imports the packs that `SHIMKIT_PACKS` names: modules that hold outside patches."""

import atexit
import importlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from shimkit._core.errors import describe
from shimkit._core.hook import when_built
from shimkit._core.patch import Patch
from shimkit._core.registry import REGISTRY
from shimkit._core.settings import PACK_FOLDERS, PACKS, pack_names, warn_during_import


class Packs:
    """A pack that is not found is tried again whenever `sys.path` has changed.

    `SHIMKIT_ACTIVE` imports shimkit as Python starts, before the script's folder is on the path.
    """

    def __init__(self, on_added: Callable[[], None]) -> None:
        self._on_added = on_added
        self._found: set[str] = set()
        self._unreported: set[str] = set()  # Not found, or half built, and not yet warned of.
        self._path_tried: list[str] | None = None
        if not os.environ.get(PACK_FOLDERS):  # Or this is a helper of a job that has its packs.
            atexit.register(self._report_missing)

    def is_waiting(self) -> bool:
        return bool(self._unreported)

    def may_be_found_now(self) -> bool:
        return self._path_tried is not None and self._path_tried != sys.path

    def load(self, *, is_path_final: bool) -> None:
        self._path_tried = None
        for name in pack_names():
            if name not in self._found:
                self._import(name, is_path_final=is_path_final)
        if not self._found.issuperset(pack_names()):
            self._path_tried = list(sys.path)
        if is_path_final:
            self._report_missing()
        for name in self._found & REGISTRY.broken_packs.keys():
            _warn(name)

    def _import(self, name: str, *, is_path_final: bool) -> None:
        is_first_try = name not in REGISTRY.broken_packs
        self._found.add(name)  # Also keeps a pack that calls shimkit from being imported twice.
        if is_first_try:
            self._unreported.add(name)
        try:
            module = _import_pack(name)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a pack must harm nothing else
            REGISTRY.broken_packs[name] = describe(error)
            is_itself = f"{name}.".startswith(f"{getattr(error, 'name', None)}.")
            if isinstance(error, ModuleNotFoundError) and (is_itself or not is_path_final):
                self._found.discard(name)
            else:
                self._unreported.discard(name)
        else:
            # It is half built if it is the pack's own import of shimkit that has led here.
            when_built(name, module, lambda: self._register(name, module))

    def _register(self, name: str, module: ModuleType) -> None:
        self._unreported.discard(name)
        try:
            patches = [value for value in vars(module).values() if type(value) is Patch]
            if not patches:
                raise ValueError("it binds no Patch to a name")
            REGISTRY.add_pack(patches)
        except ValueError as error:
            REGISTRY.broken_packs[name] = str(error)
            _warn(name)
        else:
            REGISTRY.broken_packs.pop(name, None)
            self._on_added()

    def _report_missing(self) -> None:
        for name in sorted(self._unreported - self._found):
            _warn(name)
            self._unreported.discard(name)


def _import_pack(name: str) -> ModuleType:
    """Look on `sys.path`, then where a parent process found its packs, then in this folder."""
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        dotted = re.sub(r"[/\\]", ".", name.removesuffix(".py")).strip(".")
        raise ValueError(f"a pack is named as in an import, such as {dotted.replace('-', '_')}")
    known = [folder for folder in os.environ.get(PACK_FOLDERS, "").split(os.pathsep) if folder]
    is_isolated = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
    added = [
        f for f in dict.fromkeys(known + [os.getcwd()] * (not is_isolated)) if f not in sys.path
    ]
    sys.path.extend(added)
    try:
        module = importlib.import_module(name)
    finally:
        for folder in set(added).intersection(sys.path):
            sys.path.remove(folder)
    if file := getattr(module, "__file__", None):
        depth = name.count(".") + hasattr(module, "__path__")
        folder = str(Path(file).absolute().parents[depth])
        os.environ[PACK_FOLDERS] = os.pathsep.join(dict.fromkeys([*known, folder]))
    return module


def _warn(name: str) -> None:
    warn_during_import(
        f"{PACKS}: {name} could not be loaded, and the job runs without its patches "
        f"({REGISTRY.broken_packs[name]}).",
        once_per_job=f"pack:{name}",
    )
