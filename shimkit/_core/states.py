"""Works out a patch's state from the installed version, the settings and the engine."""

from typing import NamedTuple

from shimkit._core.engine import Engine
from shimkit._core.installed import Installed, find_copy
from shimkit._core.patch import Patch
from shimkit._core.registry import REGISTRY, Library
from shimkit._core.settings import DISABLE, ENABLE, is_disabled, is_wanted
from shimkit._core.window import is_newer

MAY_BE_THERE = "the fault may be there"


class State(NamedTuple):
    version: str | None
    name: str
    reason: str


_ABSENT = State(None, "not-installed", "the library is absent")


def states_of(library: Library, engine: Engine, own_failure: str) -> dict[str, State]:
    """`own_failure` says why shimkit has missed an import, if it has."""
    patches = REGISTRY.patches_of(library)
    found = {package: find_copy(library, package) for package in library.packages}
    copies = {package: copy for package, copy in found.items() if copy}
    states = dict.fromkeys(REGISTRY.ids_of(library), _ABSENT)
    for patch_id in states.keys() & REGISTRY.broken_files.keys() if copies else ():
        version = next(iter(copies.values())).version
        states[patch_id] = State(version, "failed", REGISTRY.broken_files[patch_id])
    for patch in patches:
        if copy := _relevant_copy(patch, copies):
            name, reason = _judge(patch, copy, engine)
            if name == "pending" and own_failure:
                name, reason = "failed", own_failure
            states[patch.id] = State(copy.version, name, reason)
    return states


def _relevant_copy(patch: Patch, copies: dict[str, Installed]) -> Installed | None:
    """Of a library that installs under several names, prefer a copy that has the fault."""
    packages = dict.fromkeys(map(patch.package_of, patch.modules))

    def is_outside(copy: Installed) -> bool:
        return patch.window.place(copy.version, patch.library.tested) in ("before", "after")

    return min((copies[name] for name in packages if name in copies), key=is_outside, default=None)


def _judge(patch: Patch, copy: Installed, engine: Engine) -> tuple[str, str]:
    window, tested = patch.window, patch.library.tested
    placement = window.place(copy.version, tested)
    if placement != "unsure":
        why = f"fixed in {window.fixed}" if window.fixed else "no fixed release yet"
    elif is_newer(copy.version, tested):
        why = f"newer than {tested}, the newest release tested"
    else:
        why = f"version {copy.version or 'unknown'} does not tell whether the fault is there"

    if lost := engine.lost_targets(patch):
        return "failed", f"another tool has replaced {lost[0]}; enable() applies the patch again"
    if patch.is_applied:
        return "applied", why
    if patch.id in engine.failures:
        return "failed", engine.failures[patch.id]
    if placement == "after":
        if not window.fixed:
            return "not-affected", f"not covered after {window.last}; {MAY_BE_THERE}"
        return "fixed-upstream", why
    if placement == "before":
        if window.may_have_fault_before(copy.version):
            return "not-affected", f"not covered before {window.first}; {MAY_BE_THERE}"
        return "not-affected", f"the fault came with {window.fault_since or window.first}"
    if patch.id in engine.ruled_out_by_probe:
        return "fixed-upstream", "this build no longer has the faulty code"
    if is_disabled(patch.id, patch.group):
        return "disabled", f"switched off by {DISABLE} or disable()"
    if not is_wanted(patch):
        return "opt-in", f"ask for it with {ENABLE} or enable()"
    return "pending", f"applies on import; {why}"
