"""What a patch file declares. The commands and the table in the docs derive from it."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from shimkit._core.ids import patch_modules
from shimkit._core.libraries import LIBRARIES, Library
from shimkit._core.window import Window

__all__ = ["Patch", "Seen", "Upstream", "Window", "all_patches", "patches_of"]

Upstream = Callable[..., Any]
Fix = Callable[..., Any]
_F = TypeVar("_F", bound=Fix)


class Seen(NamedTuple):
    """What one run of a reproducer saw. It raises if that is neither the fault nor health."""

    fault: bool
    text: str


class Target(NamedTuple):
    module: str
    attribute: str
    fix: Fix
    optional: bool
    outside: tuple[str, ...]
    inside: tuple[str, ...]


class Patch:
    """One fault and its cure. A patch file binds one of these to the name `PATCH`.

    On a build whose number does not settle the matter, the patch is applied, so it must be harmless
    on fixed code, or give a `probe`: a cheap look at the target module that says whether the fault
    is there. `needs` lists the packages that only the reproducer imports. `modules_vary` says that
    each release has only some of the target modules.
    """

    def __init__(
        self,
        id: str,
        *,
        symptom: str,
        cause: str,
        cure: str,
        window: Window,
        topic: str = "",
        warns_only: bool = False,
        group: str = "",
        upstream: str = "",
        opt_in: bool = False,
        probe: Callable[[Any], bool] | None = None,
        needs: tuple[str, ...] = (),
        modules_vary: bool = False,
    ) -> None:
        self.id = id
        self.library = next(each for each in LIBRARIES if id in patch_modules(each.name))
        self.symptom = symptom
        self.cause = cause
        self.cure = cure
        self.window = window
        self.topic = topic
        self.warns_only = warns_only
        self.group = group
        self.is_applied = False
        self.upstream = upstream
        self.opt_in = opt_in
        self.probe = probe
        self.needs = needs
        self.modules_vary = modules_vary
        self.targets: list[Target] = []
        self.reproduce: Callable[[], Seen]

    def wraps(
        self,
        module: str,
        attribute: str,
        *,
        optional: bool = False,
        outside: tuple[str, ...] = (),
        inside: tuple[str, ...] = (),
    ) -> Callable[[_F], _F]:
        """Declare `fix(upstream, ...)` as the wrapper of a function, or of a `Class.method`.

        `module` is the submodule that defines it. The parameters that the fix names must be
        upstream's, in order, or the target counts as moved. `optional` is for a target that only
        some releases of the window have.
        """

        def declare(fix: _F) -> _F:
            self.targets.append(Target(module, attribute, fix, optional, outside, inside))
            return fix

        return declare

    def package_of(self, module: str) -> str:
        """Name the package whose version decides for a target, which may lie in a companion."""
        package = module.partition(".")[0]
        return package if package in self.library.packages else self.library.packages[0]

    def reproducer(self, reproduce: Callable[[], Seen]) -> Callable[[], Seen]:
        """Declare the offline reproducer. It runs in a scratch folder, with the patch on or off."""
        self.reproduce = reproduce
        return reproduce


def patches_of(library: Library) -> list[Patch]:
    return [importlib.import_module(name).PATCH for name in patch_modules(library.name).values()]


def all_patches() -> list[Patch]:
    return [patch for library in LIBRARIES for patch in patches_of(library)]
