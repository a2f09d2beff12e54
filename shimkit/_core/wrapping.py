"""Puts fixes around a function, and takes them off again."""

import functools
import graphlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shimkit._core.patch import Target
from shimkit._core.rebinding import note_replacement

Function = Callable[..., Any]


class TargetMovedError(Exception):
    """The function is not where, or not what, the patch expects."""


class Site:
    """One wrapped function, shared by all the patches that wrap it.

    What is installed is a plain function: a proxy object, such as `wrapt`'s, cannot be pickled or
    deep-copied, and breaks `torch.compile` and fingerprints.
    """

    def __init__(self, module: ModuleType, attribute: str) -> None:
        self._attribute = attribute
        self._label = f"{module.__name__}.{attribute}"
        self._name = attribute.rpartition(".")[2]
        self._owner, self._found = _resolve(module, attribute)
        found = self._found
        is_descriptor = isinstance(found, classmethod | staticmethod)
        self._original: Function = found.__func__ if is_descriptor else found
        if not callable(self._original):
            raise TargetMovedError(f"{self._label} is no longer a function")
        if isinstance(self._original, type):  # `isinstance` and subclasses would stop working.
            raise TargetMovedError(f"{self._label} is a class: wrap one of its methods")
        self._is_inherited = isinstance(self._owner, type) and self._name not in vars(self._owner)
        self._upstream = self._call_inherited if self._is_inherited else self._original
        self._targets: dict[str, list[Target]] = {}
        self._call = self._upstream
        self.installed = False

        wrapper = self._new_wrapper()
        self._wrapper = type(found)(wrapper) if is_descriptor else wrapper

    def add(self, patch_id: str, target: Target) -> None:
        _check_signature(self._label, self._original, target.fix)
        self._targets.setdefault(patch_id, []).append(target)
        self._compose()
        if not self.installed:
            self._replace(self._found, self._wrapper)
            self.installed = True

    def remove(self, patch_id: str) -> None:
        """Drop a fix. Under someone else's wrapper ours has to stay, and just passes calls on."""
        self._targets.pop(patch_id, None)
        self._compose()
        if not self._targets and vars(self._owner).get(self._name) is self._wrapper:
            if self._is_inherited:
                delattr(self._owner, self._name)
            else:
                self._replace(self._wrapper, self._found)
            self.installed = False

    def is_in(self, module: ModuleType) -> bool:
        """Say whether our wrapper has survived a reload, as that of an imported class does."""
        try:
            return _resolve(module, self._attribute)[1] is self._wrapper
        except TargetMovedError:
            return False

    def _new_wrapper(self) -> Function:
        """A generator function gets a plain wrapper: a generator in between would cost each row."""

        def plain(*args: Any, **kwargs: Any) -> Any:
            return self._call(*args, **kwargs)

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            return await self._call(*args, **kwargs)

        original = self._original
        wrapper: Function = awaiting if inspect.iscoroutinefunction(original) else plain
        functools.update_wrapper(wrapper, original)
        for name in ("cache_clear", "cache_info"):
            if hasattr(original, name):
                setattr(wrapper, name, getattr(original, name))
        if self._is_inherited:  # Or pickle finds the base class's function under its name.
            wrapper.__module__ = self._owner.__module__
            wrapper.__qualname__ = f"{self._owner.__qualname__}.{self._name}"
        return wrapper

    def _call_inherited(self, *args: Any, **kwargs: Any) -> Any:
        """Look the method up for each call, as Python would: a base class's may be replaced."""
        cls = self._owner
        if args and not isinstance(self._found, staticmethod):
            cls = args[0] if isinstance(self._found, classmethod) else type(args[0])
        order = cls.__mro__ if self._owner in cls.__mro__ else self._owner.__mro__
        bases = order[order.index(self._owner) + 1 :]
        method = next(vars(base)[self._name] for base in bases if self._name in vars(base))
        return getattr(method, "__func__", method)(*args, **kwargs)

    def _compose(self) -> None:
        call = self._upstream
        for fix in reversed(_outermost_first(self._targets)):
            call = functools.partial(fix, call)
        self._call = call

    def _replace(self, old: Any, new: Any) -> None:
        setattr(self._owner, self._name, new)
        if isinstance(self._owner, ModuleType):
            note_replacement(old, new)


def _resolve(module: ModuleType, attribute: str) -> tuple[Any, Any]:
    """Return what holds `attribute`, and its value as stored: a classmethod is not bound."""
    *path, name = attribute.split(".")
    try:
        owner = functools.reduce(getattr, path, module)
        look_up = inspect.getattr_static if isinstance(owner, type) else getattr
        return owner, look_up(owner, name)
    except AttributeError:
        raise TargetMovedError(f"{module.__name__} has no {attribute}") from None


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
