"""Keeps the patches in force in step with the settings and with what has been imported."""

import logging
import os
import threading
from collections.abc import Iterable
from types import ModuleType

# Never `from shimkit import ...`: that waits for a thread which is still arming, and waits for us.
from shimkit._core.hook import FINDER, catch_up
from shimkit._core.installed import find_copy
from shimkit._core.libraries import Library
from shimkit._core.patch import Patch, Target, patches_of
from shimkit._core.rebinding import rebind
from shimkit._core.settings import (
    DISABLE,
    ENABLE,
    is_strict,
    listed_in,
    record_switch,
    select,
    warn_once,
)
from shimkit._core.wrapping import Site, TargetMovedError

_logger = logging.getLogger("shimkit")

# Nothing is imported while this is held: its holder could wait for a thread that waits for it.
_lock = threading.RLock()
_ready: dict[str, tuple[Library, ModuleType]] = {}
_sites: dict[tuple[str, str], Site] = {}
_applied: dict[str, list[Site]] = {}
_patches: dict[str, Patch] = {}
_mended: set[tuple[str, str]] = set()

failures: dict[str, str] = {}
ruled_out_by_probe: set[str] = set()


def target_modules(library: Library) -> set[str]:
    return {target.module for patch in patches_of(library) for target in patch.targets}


def fail_patches_without_module(library: Library, package: str) -> None:
    """Report a target module that no longer exists; waiting for its import would never end."""
    copy = find_copy(library, package)
    if copy is None:
        return
    for patch in patches_of(library):
        if patch.window.place(copy.version, library.tested) in ("before", "after"):
            continue
        required = {target.module for target in patch.targets if not target.optional}
        gone = [m for m in required if m.startswith(f"{package}.") and not copy.has_module(m)]
        has_moved = not patch.modules_vary or len(gone) == len(required)
        if gone and has_moved and is_wanted(patch) and patch.id not in failures:
            _fail(patch, TargetMovedError(f"there is no module {min(gone)}"))


def is_applied(patch: Patch) -> bool:
    return patch.id in _applied


def is_wanted(patch: Patch) -> bool:
    if patch.id in listed_in(DISABLE):
        return False
    return not patch.opt_in or patch.id in listed_in(ENABLE)


def module_ready(library: Library, name: str, module: ModuleType, *, just_now: bool) -> None:
    """Patch a fully built module. `just_now`: its body has just run, perhaps for a reload."""
    with _lock:
        if just_now or _ready.get(name, (library, module))[1] is not module:
            # Its functions are new objects. The old ones stay in `_applied`, to be undone with it.
            _mended.difference_update([key for key in _mended if key[1] == name])
            for key in [key for key in _sites if key[0] == name]:
                del _sites[key]
        elif name in _ready:
            return
        _ready[name] = (library, module)
    # Searching for partials takes a while, and none can hold a function that is brand new.
    _settle([name], late=not just_now)


def switch(patterns: Iterable[str], *, on: bool) -> None:
    ids = select(patterns)
    with _lock:
        record_switch(ids, on=on)
        for patch_id in ids:
            failures.pop(patch_id, None)
    follow_settings()
    catch_up()


def follow_settings() -> None:
    _settle(list(_ready), late=True)


def _settle(names: list[str], *, late: bool) -> None:
    try:
        for name in names:
            _settle_module(name, *_ready[name])
    finally:
        with _lock:
            rebind(in_partials=late)


def _settle_module(name: str, library: Library, module: ModuleType) -> None:
    for patch in patches_of(library):
        targets = [target for target in patch.targets if target.module == name]
        if not targets or patch.id in failures:
            continue
        if not is_wanted(patch):
            _undo(patch.id)
        elif (patch.id, name) not in _mended:
            try:
                if _is_affected(patch, name, module):
                    _apply(patch, module, targets)
            except Exception as error:  # noqa: BLE001 - a patch must never break an import
                _fail(patch, error)


def _is_affected(patch: Patch, name: str, module: ModuleType) -> bool:
    installed = find_copy(patch.library, patch.package_of(name))
    placement = patch.window.place(installed and installed.version, patch.library.tested)
    if placement != "unsure":
        return placement == "inside"
    if patch.probe and name == patch.targets[0].module and not patch.probe(module):
        ruled_out_by_probe.add(patch.id)
        _undo(patch.id)
    return patch.id not in ruled_out_by_probe


def _apply(patch: Patch, module: ModuleType, targets: list[Target]) -> None:
    with _lock:
        if (patch.id, targets[0].module) in _mended or not is_wanted(patch):
            return  # Another thread came first.
        is_new = patch.id not in _applied
        _patches[patch.id] = patch
        sites = _applied.setdefault(patch.id, [])
        for target in targets:
            key = (target.module, target.attribute)
            if key not in _sites or not _sites[key].installed:
                try:
                    _sites[key] = Site(module, target.attribute)
                except TargetMovedError:
                    if target.optional:
                        continue
                    raise
            sites.append(_sites[key])
            _sites[key].add(patch.id, target.fix, target.outside, target.inside)
        if not sites:
            raise TargetMovedError(f"{module.__name__} has none of the functions to wrap")
        _mended.add((patch.id, targets[0].module))
        patch.is_applied = True
    if is_new:
        _logger.info("applied %s", patch.id)


def _undo(patch_id: str) -> None:
    with _lock:
        if patch_id in _patches:
            _patches[patch_id].is_applied = False
        for site in _applied.pop(patch_id, []):
            site.remove(patch_id)
        _mended.difference_update([key for key in _mended if key[0] == patch_id])


def _fail(patch: Patch, error: Exception) -> None:
    _undo(patch.id)
    moved = isinstance(error, TargetMovedError)
    reason = f"target moved: {error}" if moved else f"{type(error).__name__}: {error}"
    if not is_strict():  # In strict mode, a second import must fail like the first.
        failures[patch.id] = reason
    warn_once(
        f"{patch.id} could not be applied, and {patch.library.name} runs without it ({reason}). "
        f"To silence this, set SHIMKIT_DISABLE={patch.id}."
    )


def _undo_all() -> None:
    for patch_id in list(_applied):
        _undo(patch_id)
    rebind(in_partials=True)


FINDER.undo_patches = _undo_all
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
