"""Puts fixes around a function, and takes them off again."""

import functools
import graphlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from shimkit._core.rebinding import note_replacement

Function = Callable[..., Any]


class TargetMovedError(Exception):
    """The function is not where, or not what, the patch expects."""


class _Layer(NamedTuple):
    """One patch's wrapper, and the ids of the patches that it has to be outside or inside of."""

    fix: Function
    outside: tuple[str, ...]
    inside: tuple[str, ...]


class Site:
    """One wrapped function, shared by all the patches that wrap it.

    What is installed is a plain function: a `wrapt.FunctionWrapper` cannot be pickled or
    deep-copied, and breaks `torch.compile` and fingerprints.
    """

    def __init__(self, module: ModuleType, attribute: str) -> None:
        try:
            self._owner, self._name, self._found = wrapt.resolve_path(module, attribute)
        except AttributeError:
            raise TargetMovedError(f"{module.__name__} has no {attribute}") from None
        self._label = f"{module.__name__}.{attribute}"
        self._inherited = self._name not in vars(self._owner)
        found: Any = self._found
        is_descriptor = isinstance(found, classmethod | staticmethod)
        self._upstream: Function = found.__func__ if is_descriptor else found
        if not callable(self._upstream):
            raise TargetMovedError(f"{self._label} is no longer a function")
        self._fixes: dict[str, _Layer] = {}
        self._call = self._upstream
        self.installed = False

        @functools.wraps(self._upstream)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self._call(*args, **kwargs)

        self._wrapper = type(found)(wrapper) if is_descriptor else wrapper

    def add(
        self, key: str, fix: Function, outside: tuple[str, ...] = (), inside: tuple[str, ...] = ()
    ) -> None:
        _check_signature(self._label, self._upstream, fix)
        self._fixes[key] = _Layer(fix, outside, inside)
        self._compose()
        if not self.installed:
            self._replace(self._found, self._wrapper)
            self.installed = True

    def remove(self, key: str) -> None:
        """Drop a fix. Under someone else's wrapper ours has to stay, and just passes calls on."""
        self._fixes.pop(key, None)
        self._compose()
        if not self._fixes and vars(self._owner).get(self._name) is self._wrapper:
            if self._inherited:
                delattr(self._owner, self._name)
            else:
                self._replace(self._wrapper, self._found)
            self.installed = False

    def _compose(self) -> None:
        call = self._upstream
        for fix in reversed(_outermost_first(self._fixes)):
            call = functools.partial(fix, call)
        self._call = call

    def _replace(self, old: Any, new: Any) -> None:
        wrapt.apply_patch(self._owner, self._name, new)
        if isinstance(self._owner, ModuleType):
            note_replacement(old, new)


def tie_break(ids: "list[str]") -> list[str]:
    """Order wrappers that declare nothing, so that the order of enabling never matters."""
    return sorted(ids)


def _outermost_first(layers: dict[str, _Layer]) -> list[Function]:
    """Nest the fixes as they declare. One that several patches share runs once."""
    order: graphlib.TopologicalSorter[Function] = graphlib.TopologicalSorter()
    for key in tie_break(list(layers)):
        order.add(layers[key].fix)
    for key, layer in layers.items():
        pairs = [(key, other) for other in layer.outside] + [(other, key) for other in layer.inside]
        for outer, inner in pairs:
            if outer in layers and inner in layers and layers[outer].fix is not layers[inner].fix:
                order.add(layers[inner].fix, layers[outer].fix)
    return list(order.static_order())


def _check_signature(label: str, upstream: Function, fix: Function) -> None:
    theirs = inspect.signature(upstream).parameters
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
