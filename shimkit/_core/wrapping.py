"""Puts fixes around a function, and takes them off again."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from shimkit._core.rebinding import note_replacement

Function = Callable[..., Any]


class TargetMovedError(Exception):
    """The function is not where, or not what, the patch expects."""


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
        self._fixes: dict[str, Function] = {}
        self._call = self._upstream
        self.installed = False

        @functools.wraps(self._upstream)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self._call(*args, **kwargs)

        self._wrapper = type(found)(wrapper) if is_descriptor else wrapper

    def add(self, key: str, fix: Function) -> None:
        _check_signature(self._label, self._upstream, fix)
        self._fixes[key] = fix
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
        # Sorted, so that the nesting never depends on the order in which patches were enabled.
        # A fix that several patches share runs once.
        fixes = dict.fromkeys(self._fixes[key] for key in sorted(self._fixes))
        call = self._upstream
        for fix in reversed(fixes):
            call = functools.partial(fix, call)
        self._call = call

    def _replace(self, old: Any, new: Any) -> None:
        wrapt.apply_patch(self._owner, self._name, new)
        if isinstance(self._owner, ModuleType):
            note_replacement(old, new)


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
