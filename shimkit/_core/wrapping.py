"""Nests the fixes of several patches around one function."""

import functools
import graphlib
import inspect
from types import ModuleType
from typing import Any

from shimkit._core.patch import Target
from shimkit._core.rebinding import note_replacement
from shimkit._core.slot import Function, Slot, TargetMovedError


class Site(Slot):
    """One wrapped function, shared by all the patches that wrap it."""

    def __init__(self, module: ModuleType, attribute: str) -> None:
        super().__init__(module, attribute)
        self.targets: dict[str, list[Target]] = {}  # By patch id.

    def add(self, patch_id: str, target: Target) -> None:
        _check_signature(self.label, self.original, target.fix)
        self.targets.setdefault(patch_id, []).append(target)
        self._compose()
        self.install()

    def remove(self, patch_id: str) -> None:
        self.targets.pop(patch_id, None)
        self._compose()
        if not self.targets:
            self.release()

    def _compose(self) -> None:
        call = self.upstream
        for fix in reversed(_outermost_first(self.targets)):
            call = functools.partial(fix, call)
        self.call = call

    def _replace(self, old: Any, new: Any) -> None:
        super()._replace(old, new)
        if isinstance(self.owner, ModuleType):
            note_replacement(old, new)


def tie_break(ids: list[str]) -> list[str]:
    """Order wrappers that declare nothing, so that the order of enabling never matters."""
    return sorted(ids)


def _outermost_first(targets: dict[str, list[Target]]) -> list[Function]:
    """Nest the fixes as they declare. One that several patches share runs once."""
    fixes = {patch_id: [target.fix for target in own] for patch_id, own in targets.items()}
    order: graphlib.TopologicalSorter[Function] = graphlib.TopologicalSorter()
    for patch_id in tie_break(list(fixes)):
        for fix in fixes[patch_id]:
            order.add(fix)
    for target in (target for own in targets.values() for target in own):
        for other in target.inside:
            order.add(target.fix, *(fix for fix in fixes.get(other, []) if fix is not target.fix))
        for fix in (fix for other in target.outside for fix in fixes.get(other, [])):
            if fix is not target.fix:
                order.add(fix, target.fix)
    try:
        return list(order.static_order())
    except graphlib.CycleError:
        raise ValueError(f"{', '.join(sorted(fixes))} declare orders that conflict") from None


def _check_signature(label: str, upstream: Function, fix: Function) -> None:
    try:
        theirs = inspect.signature(upstream).parameters
    except ValueError:  # A function written in C need not have one.
        return
    ours = list(inspect.signature(fix).parameters.values())[1:]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    expected = [parameter.name for parameter in ours if parameter.kind not in variadic]
    found = [name for name, parameter in theirs.items() if parameter.kind not in variadic]
    if len(found) < len(theirs) and found == expected[: len(found)]:
        return  # Someone's catch-all wrapper hides the real signature.
    takes_more = len(expected) < len(ours)
    if (found[: len(expected)] if takes_more else found) != expected:
        raise TargetMovedError(
            f"{label} takes ({', '.join(found)}), where ({', '.join(expected)}) was expected"
        )
