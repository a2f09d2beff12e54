"""Connects the import hook to the engine, the packs and the carriers, each loaded when needed.

Whatever goes wrong in them ends here, as one warning: the user's import has to succeed.
"""

import os
import sys

from shimkit._core.errors import ShimkitWarning, describe
from shimkit._core.hook import ImportHook, is_being_imported
from shimkit._core.registry import REGISTRY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from types import ModuleType

    from shimkit._core.engine import Engine
    from shimkit._core.packs import Packs
    from shimkit._core.registry import Library

# Modules that start processes with another environment than ours, and the function under
# `carriers/` that takes the settings there.
_CARRIERS = {
    "multiprocessing.process": "multiprocessing.carry_to_processes",
    "ray.actor": "ray.carry_to_actors",
    "ray.job_config": "ray.carry_to_job",
}


class Arming:
    def __init__(self) -> None:
        self.failure = ""  # Why shimkit itself cannot run in this Python, if it cannot.
        self._hook = ImportHook(self)
        self._engine: Engine | None = None
        self._packs: Packs | None = None
        self._packs_variable = os.environ.get("SHIMKIT_PACKS")
        self._has_checked_variables = False

    def arm(self) -> None:
        """Watch future imports, catch up with past ones, and have child processes do the same."""
        self._hook.install()
        os.environ["SHIMKIT_ACTIVE"] = "1"
        if self._packs_variable and _is_our_command():
            return  # `shimkit run` has another path than its job. The other commands catch up.
        # While Python starts, `sys.path` still lacks the script's folder, where a pack may be.
        self._catch_up(is_path_final=not is_being_imported(sys.modules.get("site")))

    def catch_up(self) -> None:
        self._hook.install()
        self._catch_up(is_path_final=True)

    def switch(self, patterns: "Iterable[str]", *, on: bool) -> None:
        from shimkit._core.settings import record_switch, select

        self._safely(lambda: self._load_packs(is_path_final=True))
        ids = select(patterns)
        record_switch(ids, on=on)
        self._safely(lambda: self.engine().start_over(ids))
        self.follow_settings()

    def follow_settings(self, *, is_path_final: bool = True) -> None:
        """Apply and undo patches to match the variables as they are now."""
        if self._engine:
            self._safely(self._engine.follow_settings)
        self._catch_up(is_path_final=is_path_final)

    def engine(self) -> "Engine":
        if self._engine is None:
            if sys.version_info < (3, 10):  # noqa: UP036 - a child can be any Python
                raise RuntimeError(f"it needs Python 3.10, and this is {sys.version.split()[0]}")
            from shimkit._core.engine import ENGINE

            self._engine, self.failure = ENGINE, ""
        return self._engine

    # What the hook calls.

    def import_started(self, name: str) -> None:
        if library := REGISTRY.library_of(name):
            self._safely(lambda: self._watch_targets(library, name), library)

    def import_finished(self, name: str, module: "ModuleType", *, just_now: bool) -> None:
        if name in _CARRIERS:
            self._safely(lambda: self._install_carrier(name, module))
        if engine := self._engine:
            self._safely(lambda: engine.module_imported(name, module, just_now=just_now))
        if just_now and REGISTRY.library_of(name) and self._is_start_up_unfinished():
            self._catch_up(is_path_final=True)

    def has_postponed_work(self) -> bool:
        if self._packs_variable != os.environ.get("SHIMKIT_PACKS"):  # The script has set it.
            return True
        return self._packs is not None and self._packs.may_be_found_now()

    def do_postponed_work(self) -> None:
        if self.has_postponed_work():
            self._catch_up(is_path_final=False)

    def undo_patches(self) -> None:
        if self._engine:
            self._safely(self._engine.undo_all)

    def _catch_up(self, *, is_path_final: bool) -> None:
        self._watch_libraries()
        self._safely(lambda: self._load_packs(is_path_final=is_path_final))
        self._safely(self._check_variables)
        self._hook.report_all()

    def _is_start_up_unfinished(self) -> bool:
        """A pack was not found yet, or the start-up line swallowed what strict mode raised."""
        return not self._has_checked_variables

    def _watch_libraries(self) -> None:
        packages = [package for library in REGISTRY.libraries() for package in library.packages]
        self._hook.watch([*packages, *_CARRIERS])

    def _watch_targets(self, library: "Library", package: str) -> None:
        targets = self.engine().library_imported(library, package)
        self._hook.watch(targets)
        self._hook.report(targets, finished_only=True)

    def _load_packs(self, *, is_path_final: bool) -> None:
        self._packs_variable = os.environ.get("SHIMKIT_PACKS")
        if not self._packs_variable:
            return
        if self._packs is None:
            from shimkit._core.packs import Packs

            self._packs = Packs(on_added=self._pack_added)
        self._packs.load(is_path_final=is_path_final)

    def _pack_added(self) -> None:
        stdlib = getattr(sys, "stdlib_module_names", ())
        if any(library.name in stdlib for library in REGISTRY.libraries()):
            # Now, and not halfway through the import of a module that the engine needs itself.
            self._safely(self.engine)
        self._watch_libraries()
        self._hook.report_all()

    def _check_variables(self) -> None:
        if self._has_checked_variables or (self._packs and self._packs.is_waiting()):
            return  # An unknown id may be from the pack that is still to come.
        if any(name[:7].upper() == "SHIMKIT" and name != "SHIMKIT_ACTIVE" for name in os.environ):
            from shimkit._core.typos import check_variables

            check_variables()
        self._has_checked_variables = True

    def _install_carrier(self, name: str, module: "ModuleType") -> None:
        from shimkit._core.carriers import install

        install(_CARRIERS[name], module, lambda: self.follow_settings(is_path_final=False))

    def _safely(self, step: "Callable[[], object]", library: "Library | None" = None) -> None:
        try:
            step()
        except ShimkitWarning:  # Strict mode asks for it.
            raise
        except Exception as error:  # noqa: BLE001 - nothing of ours may break an import
            is_first = not self.failure
            self.failure = self.failure or describe(error)
            _warn_of_failure(self.failure, library, is_first=is_first)


def _is_our_command() -> bool:
    """Say whether this process is `shimkit ...` or `python -m shimkit ...`."""
    words = getattr(sys, "orig_argv", [])[1:3]
    return words == ["-m", "shimkit"] or any(os.path.basename(w) == "shimkit" for w in words[:1])


def _warn_of_failure(reason: str, library: "Library | None", *, is_first: bool) -> None:
    message = (
        f"shimkit cannot run in {sys.executable}, and its patches may be missing there ({reason}). "
        "Install it again for that Python or, to silence this, set SHIMKIT_DISABLE=all."
    )
    try:
        from shimkit._core.settings import is_disabled, warn_during_import

        ids = REGISTRY.ids_of(library) if library else REGISTRY.known_ids()
        if not all(map(is_disabled, ids)):
            warn_during_import(message)
    except ShimkitWarning:
        raise
    except Exception:  # noqa: BLE001 - even the settings are damaged
        if is_first:
            print(f"ShimkitWarning: {message}", file=sys.stderr)


ARMING = Arming()
