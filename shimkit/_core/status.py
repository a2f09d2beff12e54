"""Says what state each patch is in, and why."""

from dataclasses import dataclass

from shimkit._core import engine, hook, settings
from shimkit._core.installed import Installed, find_copy
from shimkit._core.patch import Patch, all_patches
from shimkit._core.window import is_newer


@dataclass(frozen=True)
class Record:
    id: str
    library: str
    version: str | None
    state: str
    reason: str


def records() -> list[Record]:
    hook.catch_up()
    return [record_of(patch) for patch in all_patches()]


def record_of(patch: Patch) -> Record:
    copy = _relevant_copy(patch)
    state, reason = _judge(patch, copy) if copy else ("not-installed", "the library is absent")
    return Record(patch.id, patch.library.name, copy.version if copy else None, state, reason)


def _relevant_copy(patch: Patch) -> Installed | None:
    """Of a library that installs under several names, prefer a copy that has the fault."""
    packages = dict.fromkeys(patch.package_of(target.module) for target in patch.targets)
    copies = [copy for package in packages if (copy := find_copy(patch.library, package))]

    def is_outside(copy: Installed) -> bool:
        return patch.window.place(copy.version, patch.library.tested) in ("before", "after")

    return min(copies, key=is_outside, default=None)


def _judge(patch: Patch, copy: Installed) -> tuple[str, str]:
    window, tested = patch.window, patch.library.tested
    placement = window.place(copy.version, tested)
    if placement != "unsure":
        why = f"fixed in {window.fixed}" if window.fixed else "no fixed release yet"
    elif is_newer(copy.version, tested):
        why = f"newer than {tested}, the newest release tested"
    else:
        why = f"version {copy.version or 'unknown'} does not tell whether the fault is there"

    if engine.is_applied(patch):
        return "applied", why
    if patch.id in engine.failures:
        return "failed", engine.failures[patch.id]
    if placement == "after":
        if not window.fixed:
            return "not-affected", f"not covered after {window.last}; the fault may be there"
        return "fixed-upstream", why
    if placement == "before":
        if window.fault_is_older:
            return "not-affected", f"not covered before {window.first}; the fault may be there"
        return "not-affected", f"the fault came with {window.first}"
    if patch.id in engine.ruled_out_by_probe:
        return "fixed-upstream", "this build no longer has the faulty code"
    if patch.id in settings.listed_in(settings.DISABLE):
        return "disabled", f"switched off by {settings.DISABLE} or disable()"
    if not engine.is_wanted(patch):
        return "opt-in", f"ask for it with {settings.ENABLE} or enable()"
    return "pending", f"applies on import; {why}"
