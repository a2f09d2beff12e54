"""Tells a listener when a watched module is about to run, and when it has run.

Normally the hook is asked to find the module, and gives it a loader that reports both moments. A
module can also get past the hook: it was imported earlier, or a finder further ahead answered for
it. The hook then finds it in `sys.modules`, and reports it as soon as it is fully built.

Nothing here loads a module that a bare Python start has not.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Protocol

    class Listener(Protocol):
        """Any of these may be called more than once for the same module."""

        def import_started(self, name: str) -> None: ...

        def import_finished(self, name: str, module: ModuleType, *, just_now: bool) -> None:
            """`just_now`: its body has just run, so no other code has used its functions yet."""

        def has_postponed_work(self) -> bool: ...

        def do_postponed_work(self) -> None: ...

        def undo_patches(self) -> None: ...


class ImportHook:
    """A finder on `sys.meta_path`.

    `find_spec` runs under the global import lock, where an import can deadlock with another
    thread. All real work therefore waits for the loader.
    """

    def __init__(self, listener: "Listener") -> None:
        self.listener = listener
        self._watched: set[str] = set()
        self._unseen: set[str] = set()
        self._searching: set[str] = set()
        self._is_catching_up = False

    def install(self) -> None:
        for finder in list(sys.meta_path):
            # Left by an earlier copy of shimkit, if someone has purged `sys.modules` since.
            if type(finder).__module__ == __name__ and finder is not self:
                sys.meta_path.remove(finder)
                vars(finder)["listener"].undo_patches()
        if self not in sys.meta_path:
            # Never first: programs put a finder there for a while, and take it out with `pop(0)`.
            sys.meta_path.insert(1, self)

    def watch(self, names: "Iterable[str]") -> None:
        """Watch for future imports of `names`. `report` deals with past ones."""
        new = set(names) - self._watched
        self._watched |= new
        self._unseen |= new

    def report(self, names: "Iterable[str]", *, finished_only: bool = False) -> None:
        """Tell the listener of each of `names` that is imported, or is being imported."""
        present = {name: sys.modules.get(name) for name in sorted(names) if name in sys.modules}
        self._unseen -= present.keys()
        for name, module in present.items():
            if module is not None:
                if not finished_only:
                    self.listener.import_started(name)
                self._report_finished(name, module)

    def report_all(self) -> None:
        self.report(self._watched)

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name in self._searching:  # Another delegating finder is asking us back.
            return None
        if name not in self._watched and not self._is_behind():
            return None
        finders = list(sys.meta_path)
        self._searching.add(name)
        try:
            for finder in finders[finders.index(self) + 1 :] if self in finders else finders:
                if not hasattr(finder, "find_spec"):
                    continue
                if (spec := finder.find_spec(name, path, target)) is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _ReportingLoader(self, name, spec.loader)  # type: ignore[assignment]
                    return spec
        finally:
            self._searching.discard(name)
        return None

    def run_module(self, name: str, module: "ModuleType", loader: "Any") -> None:
        self._unseen.discard(name)
        # After the module and not inside it: what we import may be the very module, half built.
        catches_up = self._is_behind()
        self._is_catching_up |= catches_up
        try:
            if name in self._watched:
                self.listener.import_started(name)
            loader.exec_module(module)
            if name in self._watched:
                self.listener.import_finished(name, module, just_now=True)
            if catches_up:
                self._catch_up()
        finally:
            if catches_up:
                self._is_catching_up = False

    def _is_behind(self) -> bool:
        if self._is_catching_up:
            return False
        return bool(self._missed()) or self.listener.has_postponed_work()

    def _missed(self) -> "set[str]":
        return sys.modules.keys() & self._unseen

    def _catch_up(self) -> None:
        self.listener.do_postponed_work()
        for name in self._missed():
            self._unseen.discard(name)
            when_built(name, sys.modules.get(name), lambda name=name: self.report([name]))  # type: ignore[misc]

    def _report_finished(self, name: str, module: "ModuleType") -> None:
        when_built(
            name, module, lambda: self.listener.import_finished(name, module, just_now=False)
        )


class _ReportingLoader:
    """Takes the place of a module's real loader until the module runs."""

    def __init__(self, hook: ImportHook, name: str, real: "Any") -> None:
        self._hook = hook
        self._name = name
        self._real = real

    def __getattr__(self, attribute: str) -> "Any":
        return getattr(object.__getattribute__(self, "_real"), attribute)

    def exec_module(self, module: "ModuleType") -> None:
        spec: Any = module.__spec__
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._real
        if spec is not None and spec.loader is self:
            spec.loader = self._real
        self._hook.run_module(self._name, module, self._real)


def is_being_imported(module: object) -> bool:
    return bool(getattr(_spec_of(module), "_initializing", False))


def when_built(name: str, module: object, action: "Callable[[], None]") -> None:
    """Call `action` now or, if the body of `module` is still running, as soon as that has ended.

    The module's loader is already at work then, so the only sign left is importlib clearing the
    spec's `_initializing` flag. For that long, the spec gets a class that notices it.
    """
    spec = _spec_of(module)
    if is_being_imported(module):
        if not hasattr(spec, "_shimkit_actions"):
            spec.__class__ = _noticing_class(type(spec), name, module)
        getattr(spec, "_shimkit_actions", []).append(action)
    if not is_being_imported(module):  # Asked again, as another thread may have just finished.
        action()


def _noticing_class(plain: "Any", name: str, module: object) -> type:
    actions: list[Callable[[], None]] = []

    def set_attribute(spec: "Any", attribute: str, value: object) -> None:
        plain.__setattr__(spec, attribute, value)
        if attribute == "_initializing" and not value:
            spec.__class__ = plain
            if sys.modules.get(name) is module:  # Or its import has failed.
                for action in actions:
                    action()

    members = {"__setattr__": set_attribute, "_shimkit_actions": actions}
    return type(plain.__name__, (plain,), members)


def _spec_of(module: object) -> "Any":
    """Any ordinary look at a lazy module would run it."""
    try:
        return object.__getattribute__(module, "__spec__")
    except AttributeError:
        return None
