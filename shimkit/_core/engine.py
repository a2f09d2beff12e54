"""Keeps the patches in force in step with the settings and with what has been imported."""

import logging
from collections.abc import Iterable
from types import ModuleType

# Never `from shimkit import ...`: that waits for a thread which is still arming, and waits for us.
from shimkit._core.errors import describe
from shimkit._core.installed import Installed, find_copy
from shimkit._core.patch import Patch
from shimkit._core.rebinding import rebind
from shimkit._core.registry import REGISTRY, Library, is_applied
from shimkit._core.settings import DISABLE, is_disabled, is_strict, is_wanted, warn_during_import
from shimkit._core.slot import LOCK, TargetMovedError
from shimkit._core.wrapping import Site

_logger = logging.getLogger("shimkit")
_Failures = dict[Library, dict[str, str]]  # Why each patch failed, by its id.


class Engine:
    def __init__(self) -> None:
        self.failures: dict[str, str] = {}
        self.ruled_out_by_probe: set[str] = set()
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
        reasons = {each: REGISTRY.broken_files[each] for each in broken}
        for patch in patches:
            if (patch, package) in self._have_their_modules:
                continue
            if is_wanted(patch) and patch.id not in self.failures:
                try:
                    _check_modules_exist(patch, copy)
                    self._have_their_modules.add((patch, package))
                except Exception as error:  # noqa: BLE001 - one patch must not take the rest
                    reasons[patch.id] = self._fail(patch, error)
        _warn(library, reasons)
        # Another library's patch may have brought one of the modules in already.
        self._settle({name for patch in new for name in patch.modules}, late=True)
        return {name for patch in patches for name in patch.modules}

    def module_imported(self, name: str, module: ModuleType, *, just_now: bool) -> None:
        """Patch a fully built module. `just_now`: its body has just run, perhaps for a reload."""
        with LOCK:
            if just_now or self._modules.get(name, module) is not module:
                self._forget_module(name, module)
            elif name in self._modules:
                return
            self._modules[name] = module
        # Searching for partials takes a while, and none can hold a function that is brand new.
        self._settle([name], late=not just_now)

    def start_over(self, ids: Iterable[str]) -> None:
        """Have the next `follow_settings` try again those patches that are not in force."""
        for patch_id in ids:
            self.failures.pop(patch_id, None)
            if (patch := REGISTRY.loaded(patch_id)) and self.lost_targets(patch):
                self._undo(patch)

    def lost_targets(self, patch: Patch) -> list[str]:
        """Name the functions from which another tool has taken the wrapper of an applied patch."""
        with LOCK:
            applied = [t for t in patch.targets if (patch, t.module) in self._applied_modules]
            sites = filter(None, (self._sites.get((t.module, t.attribute)) for t in applied))
            return [s.label for s in sites if not (patch.id in s.targets and s.is_reached())]

    def follow_settings(self) -> None:
        self._settle(list(self._modules), late=True)

    def undo_all(self) -> None:
        for patch in list(self._sites_of):
            self._undo(patch)
        rebind(in_partials=True)

    def _forget_module(self, name: str, module: ModuleType) -> None:
        """Its functions are new objects. The old ones stay with their patch, to be undone too."""
        self._applied_modules = {key for key in self._applied_modules if key[1] != name}
        for home, attribute in list(self._sites):
            if home == name and not self._sites[home, attribute].is_in(module, attribute):
                del self._sites[home, attribute]

    def _settle(self, names: Iterable[str], *, late: bool) -> None:
        failures: _Failures = {}
        try:
            for name in [name for name in names if name in self._modules]:
                for patch in REGISTRY.patches_on(name):
                    if patch in self._active and patch.id not in self.failures:
                        self._settle_patch(patch, name, failures)
        finally:
            with LOCK:
                rebind(in_partials=late)
        for library, reasons in failures.items():
            _warn(library, reasons)

    def _settle_patch(self, patch: Patch, name: str, failures: _Failures) -> None:
        if not _may_apply(patch):
            self._undo(patch)
        elif (patch, name) not in self._applied_modules:
            was_applied = patch.is_applied
            try:
                if self._is_affected(patch, name):
                    self._apply(patch, name)
            except Exception as error:  # noqa: BLE001 - a patch must never break an import
                failures.setdefault(patch.library, {})[patch.id] = self._fail(patch, error)
            if patch.is_applied and not was_applied:
                _logger.info("applied %s", patch.id)
                waiting = [m for each in REGISTRY.dependants_of(patch.id) for m in each.modules]
                if waiting := [module for module in waiting if module in self._modules]:
                    self._settle(waiting, late=True)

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
        with LOCK:
            if (patch, name) in self._applied_modules or not _may_apply(patch):
                return  # Another thread came first.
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

    def _site(self, name: str, attribute: str) -> Site:
        """Keep to the earlier site where possible, since the program may hold on to its wrapper."""
        earlier = self._sites.get((name, attribute))
        if earlier and earlier.is_reached():
            return earlier
        site = Site(self._modules[name], attribute)
        if earlier and earlier.owner is site.owner and earlier.found is site.found:
            return earlier
        self._sites[name, attribute] = site
        return site

    def _undo(self, patch: Patch) -> None:
        with LOCK:
            patch.is_applied = False
            for step in list(patch.undo_steps.values()):
                step()
            if patch not in self._sites_of:
                return
            for site in self._sites_of.pop(patch):
                site.remove(patch.id)
            self._applied_modules -= {(patch, name) for name in patch.modules}
            for dependant in REGISTRY.dependants_of(patch.id):
                self._undo(dependant)

    def _fail(self, patch: Patch, error: Exception) -> str:
        """Take the patch off, and return the reason to warn of."""
        self._undo(patch)
        reason = (
            f"target moved: {error}" if isinstance(error, TargetMovedError) else describe(error)
        )
        if not is_strict():  # In strict mode, a second import must fail like the first.
            self.failures[patch.id] = reason
        return reason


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
    """Give one warning for each reason: a damaged file or a moved target can take many patches."""
    for reason in dict.fromkeys(reasons.values()):
        if ids := sorted(i for i in reasons if reasons[i] == reason and not is_disabled(i)):
            warn_during_import(
                f"{', '.join(ids)} could not be applied, and {library.name} runs without "
                f"{'it' if len(ids) == 1 else 'them'} ({reason}). "
                f"To silence this, set {DISABLE}={','.join(ids)}."
            )


ENGINE = Engine()
