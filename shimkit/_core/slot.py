"""Puts one wrapper in an attribute of a module, a class or an instance, and takes it out again."""

import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import wrapt

Function = Callable[..., Any]

# Nothing is imported while this is held: its holder could wait for a thread that waits for it.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # Or a child could inherit the lock from a thread it lacks.
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


class TargetMovedError(Exception):
    """The function is not where, or not what, the patch expects."""


class Slot:
    """A wrapper that passes each call to `call`, which is `upstream` until someone changes it.

    What is installed is a plain function: a proxy object, such as `wrapt`'s, cannot be pickled or
    deep-copied, and breaks `torch.compile` and fingerprints.
    """

    # Released under another wrapper. Each comes out once those above it are gone.
    _buried: ClassVar["weakref.WeakSet[Slot]"] = weakref.WeakSet()

    def __init__(self, root: Any, path: str) -> None:
        root_name = getattr(root, "__name__", type(root).__name__)
        self.label = f"{root_name}.{path}"
        self.owner: Any
        self.found: Any
        try:
            self.owner, self._name, self.found = wrapt.resolve_path(root, path)
        except AttributeError:
            raise TargetMovedError(f"{root_name} has no {path}") from None
        # `isinstance`, since a tracer's proxy passes for what it wraps.
        self._kind = next(
            (k for k in (classmethod, staticmethod) if isinstance(self.found, k)), None
        )
        self.original: Function = self.found.__func__ if self._kind else self.found
        if not callable(self.original):
            raise TargetMovedError(f"{self.label} is no longer a function")
        if isinstance(self.original, type):  # `isinstance` and subclasses would stop working.
            raise TargetMovedError(f"{self.label} is a class: wrap one of its methods")
        self._was_own = self._is_own()
        self.upstream = self.call = self._find_upstream()
        self.wrapper: Any = None  # While it is installed.

    def install(self) -> None:
        self._buried.discard(self)
        if self.wrapper is None:
            wrapper = self._new_wrapper()
            wrapper = self._kind(wrapper) if self._kind else wrapper
            wrapt.apply_patch(self.owner, self._name, wrapper)
            self.wrapper = wrapper

    def release(self) -> None:
        """Under another wrapper ours has to stay, and just passes calls on."""
        self.call = self.upstream
        self._buried.add(self)
        while slot := next((each for each in self._buried if each._is_outermost()), None):
            self._buried.discard(slot)
            slot._take_out()

    def _take_out(self) -> None:
        if self._is_own() and not self._was_own:
            delattr(self.owner, self._name)
        else:
            wrapt.apply_patch(self.owner, self._name, self.found)
        self.wrapper = None  # It refers back to us, and would keep the owner until a collection.

    def _is_outermost(self) -> bool:
        return self.wrapper is not None and self._current() is self.wrapper

    def _is_own(self) -> bool:
        return self._name in getattr(self.owner, "__dict__", ())

    def _current(self) -> Any:
        try:
            return wrapt.resolve_path(self.owner, self._name)[2]
        except AttributeError:
            return None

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
        if type(self.found) in (type(_call_bound), classmethod, staticmethod):
            return self.original  # Binding it would only cost time.
        return functools.partial(_call_bound, self.found, self.owner)

    def _call_inherited(self, /, *args: Any, **kwargs: Any) -> Any:
        """Look the method up for each call, as Python would: a base class's may be replaced."""
        cls: Any = self.owner
        if args and self._kind is not staticmethod:
            cls = args[0] if self._kind is classmethod else type(args[0])
        order = cls.__mro__ if self.owner in cls.__mro__ else self.owner.__mro__
        bases = order[order.index(self.owner) + 1 :]
        method = next(vars(base)[self._name] for base in bases if self._name in vars(base))
        return _call_bound(method, cls, *args, **kwargs)


def _call_bound(method: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Call what a class holds as Python would. Only so does a tracer's wrapper get its instance."""
    if isinstance(method, classmethod):
        return method.__get__(None, args[0])(*args[1:], **kwargs)
    if isinstance(method, staticmethod) or not args:
        return method.__get__(None, cls)(*args, **kwargs)
    return method.__get__(args[0], type(args[0]))(*args[1:], **kwargs)
