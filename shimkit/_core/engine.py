"""Keeps the patches in force in step with the settings and with what has been imported."""

import logging
import os
import threading
from collections.abc import Iterable
from types import ModuleType

# Never `from shimkit import ...`: that waits for a thread which is still arming, and waits for us.
from shimkit._core.errors import describe
from shimkit._core.installed import Installed, find_copy
from shimkit._core.patch import Patch
from shimkit._core.rebinding import rebind
from shimkit._core.registry import REGISTRY, Library, is_applied
from shimkit._core.settings import DISABLE, is_disabled, is_strict, is_wanted, warn_during_import
from shimkit._core.wrapping import Site, TargetMovedError

_logger = logging.getLogger("shimkit")


class Engine:
    def __init__(self) -> None:
        self.failures: dict[str, str] = {}
        self.ruled_out_by_probe: set[str] = set()
        # Nothing is imported while this is held: its holder could wait for a thread that waits
        # for it.
        self.lock = threading.RLock()
        self._imported_copies: dict[Library, Installed] = {}
        self._active: set[Patch] = set()  # Those whose library has been imported.
        self._have_their_modules: set[tuple[Patch, str]] = set()
        self._modules: dict[str, ModuleType] = {}
        self._sites: dict[tuple[str, str], Site] = {}
        self._sites_of: dict[Patch, list[Site]] = {}
        self._applied_modules: set[tuple[Patch, str]] = set()

    def library_imported(self, library: Library, package: str) -> set[str]:
        """Load a library's patches, and return the modules whose import they wait for."""
        patches = REGISTRY.patches_of(library)
        copy = find_copy(library, package)
        if copy is None:
            return set()
        new = [patch for patch in patches if patch not in self._active]
        self._imported_copies[library] = copy
        self._active.update(new)
        broken = REGISTRY.broken_files.keys() & REGISTRY.ids_of(library)
        _warn(library, {each: REGISTRY.broken_files[each] for each in broken})
        for patch in patches:
            if (patch, package) in self._have_their_modules:
                continue
            if is_wanted(patch) and patch.id not in self.failures:
                try:
                    _check_modules_exist(patch, copy)
                    self._have_their_modules.add((patch, package))
                except Exception as error:  # noqa: BLE001 - one patch must not take the rest
                    self._fail(patch, error)
        # Another library's patch may have brought one of the modules in already.
        self._settle({name for patch in new for name in patch.modules}, late=True)
        return {name for patch in patches for name in patch.modules}

    def module_imported(self, name: str, module: ModuleType, *, just_now: bool) -> None:
        """Patch a fully built module. `just_now`: its body has just run, perhaps for a reload."""
        with self.lock:
            if just_now or self._modules.get(name, module) is not module:
                self._forget_module(name, module)
            elif name in self._modules:
                return
            self._modules[name] = module
        # Searching for partials takes a while, and none can hold a function that is brand new.
        self._settle([name], late=not just_now)

    def forget_failures(self, ids: Iterable[str]) -> None:
        for patch_id in ids:
            self.failures.pop(patch_id, None)

    def follow_settings(self) -> None:
        self._settle(list(self._modules), late=True)

    def undo_all(self) -> None:
        for patch in list(self._sites_of):
            self._undo(patch)
        rebind(in_partials=True)

    def _forget_module(self, name: str, module: ModuleType) -> None:
        """Its functions are new objects. The old ones stay with their patch, to be undone too."""
        self._applied_modules = {key for key in self._applied_modules if key[1] != name}
        self._sites = {
            key: site for key, site in self._sites.items() if key[0] != name or site.is_in(module)
        }

    def _settle(self, names: Iterable[str], *, late: bool) -> None:
        try:
            for name in [name for name in names if name in self._modules]:
                for patch in REGISTRY.patches_on(name):
                    if patch in self._active and patch.id not in self.failures:
                        self._settle_patch(patch, name)
        finally:
            with self.lock:
                rebind(in_partials=late)

    def _settle_patch(self, patch: Patch, name: str) -> None:
        if not _may_apply(patch):
            self._undo(patch)
        elif (patch, name) not in self._applied_modules:
            try:
                if self._is_affected(patch, name):
                    self._apply(patch, name)
            except Exception as error:  # noqa: BLE001 - a patch must never break an import
                self._fail(patch, error)

    def _is_affected(self, patch: Patch, name: str) -> bool:
        library = patch.library
        copy = find_copy(library, patch.package_of(name)) or self._imported_copies[library]
        placement = patch.window.place(copy.version, library.tested)
        if placement != "unsure":
            return placement == "inside"
        if patch.probe and name == patch.modules[0] and not patch.probe(self._modules[name]):
            self.ruled_out_by_probe.add(patch.id)
            self._undo(patch)  # Its other modules may have come first.
        return patch.id not in self.ruled_out_by_probe

    def _apply(self, patch: Patch, name: str) -> None:
        with self.lock:
            if (patch, name) in self._applied_modules or not _may_apply(patch):
                return  # Another thread came first.
            is_new = not patch.is_applied
            sites = self._sites_of.setdefault(patch, [])
            targets = [target for target in patch.targets if target.module == name]
            for target in targets:
                try:
                    site = self._site(name, target.attribute)
                except TargetMovedError:
                    if target.optional:
                        continue
                    raise
                sites.append(site)
                site.add(patch.id, target)
            self._applied_modules.add((patch, name))
            # With only optional targets here, a module that is still to come may have the rest.
            if not sites and all((patch, each) in self._applied_modules for each in patch.modules):
                raise TargetMovedError(f"{name} has none of the functions to wrap")
            patch.is_applied = bool(sites)
        if is_new and patch.is_applied:
            _logger.info("applied %s", patch.id)
            for dependant in self._dependants_of(patch):
                for module in dependant.modules:
                    if module in self._modules and dependant.id not in self.failures:
                        self._settle_patch(dependant, module)

    def _dependants_of(self, patch: Patch) -> list[Patch]:
        return [each for each in list(self._active) if patch.id in each.requires]

    def _site(self, name: str, attribute: str) -> Site:
        site = self._sites.get((name, attribute))
        if site is None or not site.installed:
            site = self._sites[name, attribute] = Site(self._modules[name], attribute)
        return site

    def _undo(self, patch: Patch) -> None:
        with self.lock:
            if patch not in self._sites_of:
                return
            patch.is_applied = False
            for site in self._sites_of.pop(patch, []):
                site.remove(patch.id)
            self._applied_modules -= {(patch, name) for name in patch.modules}
            for step in list(patch.undo_steps.values()):
                step()
            for dependant in self._dependants_of(patch):
                self._undo(dependant)

    def _fail(self, patch: Patch, error: Exception) -> None:
        self._undo(patch)
        reason = (
            f"target moved: {error}" if isinstance(error, TargetMovedError) else describe(error)
        )
        if not is_strict():  # In strict mode, a second import must fail like the first.
            self.failures[patch.id] = reason
        _warn(patch.library, {patch.id: reason})


def _may_apply(patch: Patch) -> bool:
    return is_wanted(patch) and all(map(is_applied, patch.requires))


def _check_modules_exist(patch: Patch, copy: Installed) -> None:
    """Notice a target module that no longer exists; waiting for its import would never end."""
    if patch.window.place(copy.version, patch.library.tested) in ("before", "after"):
        return
    required = {target.module for target in patch.targets if not target.optional}
    gone = [m for m in required if m.startswith(f"{copy.package}.") and not copy.has_module(m)]
    if gone and (not patch.modules_vary or len(gone) == len(required)):
        raise TargetMovedError(f"there is no module {min(gone)}")


def _warn(library: Library, reasons: dict[str, str]) -> None:
    """Give one warning for each reason: one damaged file can take many patches with it."""
    for reason in dict.fromkeys(reasons.values()):
        if ids := sorted(i for i in reasons if reasons[i] == reason and not is_disabled(i)):
            warn_during_import(
                f"{', '.join(ids)} could not be applied, and {library.name} runs without "
                f"{'it' if len(ids) == 1 else 'them'} ({reason}). "
                f"To silence this, set {DISABLE}={','.join(ids)}."
            )


ENGINE = Engine()
if hasattr(os, "register_at_fork"):  # Or a child could inherit the lock from a thread it lacks.
    _lock = ENGINE.lock
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
