"""Notices when a watched module has been imported. Loads nothing that start-up has not."""

import os
import sys

from shimkit._core.libraries import CARRIERS, LIBRARIES, Library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_PACKAGES = {package: library for library in LIBRARIES for package in library.packages}
_targets: "dict[str, Library]" = {}
_watched = {*_PACKAGES, *CARRIERS}


def arm() -> None:
    """Watch future imports, catch up with past ones, and have child processes do the same."""
    for finder in list(sys.meta_path):
        # Left by an earlier copy of shimkit, if someone has purged `sys.modules` since.
        if type(finder).__module__ == __name__ and finder is not FINDER:
            sys.meta_path.remove(finder)
            getattr(finder, "undo_patches", lambda: None)()
    if FINDER not in sys.meta_path:
        sys.meta_path.insert(0, FINDER)
    os.environ["SHIMKIT_ACTIVE"] = "1"
    if any(os.environ.get(f"SHIMKIT_{name}") for name in ("DISABLE", "ENABLE", "STRICT")):
        from shimkit._core.settings import check_variables

        check_variables()
    catch_up()


def catch_up() -> None:
    """Deal with every watched module that is already imported, or is being imported."""
    for package in _PACKAGES:
        if sys.modules.get(package) is not None:
            _watch_targets(package)
    _report_imported(CARRIERS)


def _watch_targets(package: str) -> None:
    from shimkit._core.engine import fail_patches_without_module, target_modules

    fail_patches_without_module(_PACKAGES[package], package)
    names = sorted(target_modules(_PACKAGES[package]))
    _targets.update(dict.fromkeys(names, _PACKAGES[package]))
    _watched.update(names)
    _report_imported(names)


def _report_imported(names: "Iterable[str]") -> None:
    for name in names:
        if (module := sys.modules.get(name)) is not None:
            _once_built(name, module)


def _imported(name: str, module: "ModuleType", *, just_now: bool) -> None:
    if name in CARRIERS:
        from shimkit._core.carriers import install

        install(CARRIERS[name], module)
    elif name in _targets:
        from shimkit._core.engine import module_ready

        module_ready(_targets[name], name, module, just_now=just_now)


def _once_built(name: str, module: "ModuleType") -> None:
    """Report `module` now or, if its body is still running, as soon as that has ended."""
    spec: Any = getattr(module, "__spec__", None)
    if getattr(spec, "_initializing", False) and not hasattr(spec, "_shimkit_waits"):
        # Its loader is already at work, so the only sign left is importlib clearing this flag.
        plain: Any = type(spec)

        def set_attribute(self: "Any", attribute: str, value: object) -> None:
            plain.__setattr__(self, attribute, value)
            if attribute == "_initializing" and not value:
                self.__class__ = plain
                if sys.modules.get(name) is module:
                    _imported(name, module, just_now=False)

        members = {"__setattr__": set_attribute, "_shimkit_waits": True}
        spec.__class__ = type(plain.__name__, (plain,), members)
    if not getattr(spec, "_initializing", False):
        _imported(name, module, just_now=False)


class _Loader:
    """Stands in for a module's real loader until the module runs."""

    def __init__(self, name: str, real: "Any") -> None:
        self._name = name
        self._real = real

    def __getattr__(self, attribute: str) -> "Any":
        return getattr(object.__getattribute__(self, "_real"), attribute)

    def exec_module(self, module: "ModuleType") -> None:
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._real
        if module.__spec__ is not None and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = self._real
        if FINDER.may_have_missed_imports:
            FINDER.may_have_missed_imports = False
            catch_up()
        if self._name in _PACKAGES:
            _watch_targets(self._name)
        self._real.exec_module(module)
        if self._name in _watched:
            _imported(self._name, module, just_now=True)


class _Finder:
    """Lets the other finders find a watched module, then lends it a `_Loader`.

    `find_spec` runs under the global import lock, where an import can deadlock with another
    thread. All real work therefore waits for the loader.
    """

    undo_patches: "Callable[[], None]"
    may_have_missed_imports = False

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name in self._searching:  # Another delegating finder is asking us back.
            return None
        if sys.meta_path[0] is not self and self in sys.meta_path:
            # A finder ahead of us could answer for a watched module, and we would never hear.
            sys.meta_path.remove(self)
            sys.meta_path.insert(0, self)
            self.may_have_missed_imports = not _PACKAGES.keys().isdisjoint(sys.modules)
        if name not in _watched and not self.may_have_missed_imports:
            return None
        self._searching.add(name)
        try:
            for finder in list(sys.meta_path):
                spec = (
                    finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                )
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(name, spec.loader)  # type: ignore[assignment]
                    return spec
        finally:
            self._searching.discard(name)
        return None


FINDER = _Finder()
