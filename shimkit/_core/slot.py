"""Puts one wrapper in an attribute of a module, a class or an instance, and takes it out again."""

import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import wrapt

Function = Callable[..., Any]
_DECORATORS = (classmethod, staticmethod)

# Nothing is imported while this is held: its holder could wait for a thread that waits for it.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # Or a child could inherit the lock from a thread it lacks.
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )

_by_wrapper_id: "weakref.WeakValueDictionary[int, Slot]" = weakref.WeakValueDictionary()


class TargetMovedError(Exception):
    """The function is not where, or not what, the patch expects."""


class Slot:
    """A wrapper that passes each call to `call`, which is `upstream` until someone changes it.

    What is installed is a plain function: a proxy object, such as `wrapt`'s, cannot be pickled or
    deep-copied, and breaks `torch.compile` and fingerprints.
    """

    def __init__(self, root: Any, path: str) -> None:
        root_name = getattr(root, "__name__", type(root).__name__)
        self.label = f"{root_name}.{path}"
        self.owner: Any
        self.found: Any  # As stored: a classmethod is not bound.
        try:
            self.owner, self._name, self.found = wrapt.resolve_path(root, path)
        except AttributeError:
            raise TargetMovedError(f"{root_name} has no {path}") from None
        # `isinstance`, since a tracer's proxy passes for what it wraps.
        self._decorator: Any = next((d for d in _DECORATORS if isinstance(self.found, d)), None)
        self.original: Function = self.found.__func__ if self._decorator else self.found
        if type(self.found) is property and self.found.fget:
            self._decorator, self.original = self.found.getter, self.found.fget
        if not callable(self.original):
            raise TargetMovedError(f"{self.label} is no longer a function")
        if isinstance(self.original, type):  # `isinstance` and subclasses would stop working.
            raise TargetMovedError(f"{self.label} is a class: wrap one of its methods")
        if isinstance(self.owner, type) and not hasattr(type(self.found), "__get__"):
            self._decorator = staticmethod  # It never got an instance, and a function would.
        self._was_own = self._is_own()
        self.upstream = self.call = self._find_upstream()
        self._is_installed = self._is_released = False
        # Weak, so that it shows when another tool has dropped the wrapper, and forms no cycle.
        self._wrapper: Callable[[], Function | None] = lambda: None

    def install(self) -> None:
        """Put the wrapper in place: the earlier one if it lives, as the program may hold it."""
        self._is_released = False
        if not self.is_reached():
            wrapper = self._wrapper() or self._new_wrapper()
            self._wrapper = weakref.ref(wrapper)
            _by_wrapper_id[id(wrapper)] = self
            self._replace(self.found, self._decorator(wrapper) if self._decorator else wrapper)
            self._is_installed = True

    def release(self) -> None:
        """Under another wrapper ours has to stay. It passes calls on, and leaves with that one."""
        self.call, self._is_released = self.upstream, True
        while (outermost := self._outermost()) and outermost._is_released:
            outermost._take_out()

    def is_reached(self) -> bool:
        """Say whether calls still come through the wrapper, which another tool may have removed.

        A stranger's function that does not say what it wraps counts as calling ours, if ours lives.
        """
        wrapper = self._wrapper()
        if wrapper is None or not self._is_installed:
            return False
        inner = _unwrap(self._current(), down_to=wrapper)
        return inner is wrapper or (inner is not None and inner is not _unwrap(self.original))

    def is_in(self, root: Any, path: str) -> bool:
        """Say whether the wrapper has survived a reload, as that of an imported class does."""
        wrapper = self._wrapper()
        return wrapper is not None and _unwrap(_stored(root, path), down_to=wrapper) is wrapper

    def _outermost(self) -> "Slot | None":
        function = _undecorated(self._current())
        slot = _by_wrapper_id.get(id(function))
        if slot is None or not slot._is_installed or slot._wrapper() is not function:
            return None
        return slot if slot.owner is self.owner and slot._name == self._name else None

    def _take_out(self) -> None:
        self._is_installed = False
        self._replace(self._current(), self.found)
        if self._is_own() and not self._was_own:
            delattr(self.owner, self._name)

    def _replace(self, old: Any, new: Any) -> None:
        wrapt.apply_patch(self.owner, self._name, new)

    def _current(self) -> Any:
        return _stored(self.owner, self._name)

    def _is_own(self) -> bool:
        return self._name in getattr(self.owner, "__dict__", ())

    def _new_wrapper(self) -> Function:
        """A generator function gets a plain wrapper: a generator in between would cost each row."""

        def plain(*args: Any, **kwargs: Any) -> Any:
            return self.call(*args, **kwargs)

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            return await self.call(*args, **kwargs)

        wrapper: Function = awaiting if inspect.iscoroutinefunction(self.original) else plain
        functools.update_wrapper(wrapper, self.original)
        for name in ("cache_clear", "cache_info"):
            if hasattr(self.original, name):
                setattr(wrapper, name, getattr(self.original, name))
        if isinstance(self.owner, type) and not self._was_own:
            # Or pickle finds the base class's function under its name.
            wrapper.__module__ = self.owner.__module__
            wrapper.__qualname__ = f"{self.owner.__qualname__}.{self._name}"
        return wrapper

    def _find_upstream(self) -> Function:
        if not isinstance(self.owner, type):
            return self.original
        if not self._was_own:
            return self._call_inherited
        if type(_undecorated(self.found)) is FunctionType:
            return self.original
        return functools.partial(self._call_method, self.found)

    def _call_inherited(self, /, *args: Any, **kwargs: Any) -> Any:
        """Look the method up for each call, as Python would: a base class's may be replaced."""
        cls = self.owner
        if args and self._decorator is not staticmethod:
            cls = args[0] if self._decorator is classmethod else type(args[0])
        order = cls.__mro__ if self.owner in cls.__mro__ else self.owner.__mro__
        bases = order[order.index(self.owner) + 1 :]
        method = next(vars(base)[self._name] for base in bases if self._name in vars(base))
        return self._call_method(method, *args, **kwargs)

    def _call_method(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Bind a class's method as Python would: only so does a tracer's proxy get its instance."""
        if type(method) is FunctionType:
            return method(*args, **kwargs)
        if type(method) is property:
            return method.__get__(*args)
        instance, cls = None, self.owner
        if self._decorator is classmethod:
            cls, args = args[0], args[1:]
        elif self._decorator is None and args and args[0] is not None:
            instance, cls, args = args[0], type(args[0]), args[1:]
        if hasattr(type(method), "__get__"):
            method = method.__get__(instance, cls)
        return method(*args, **kwargs)


def _stored(root: Any, path: str) -> Any:
    try:
        return wrapt.resolve_path(root, path)[2]
    except AttributeError:
        return None


def _undecorated(value: Any) -> Any:
    if type(value) is property:
        return value.fget
    return value.__func__ if type(value) in _DECORATORS else value


def _unwrap(value: Any, down_to: Function | None = None) -> Any:
    """Follow `__wrapped__`, which `functools.wraps`, `wrapt` and `classmethod` all set."""

    def unbound(each: Any) -> Any:
        return each.__func__ if type(each) is MethodType else each

    try:
        return unbound(
            inspect.unwrap(_undecorated(value), stop=lambda each: unbound(each) is down_to)
        )
    except ValueError:  # It wraps itself, or has every attribute.
        return value
