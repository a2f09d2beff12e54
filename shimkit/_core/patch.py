"""What a patch file declares. The commands and the table in the docs derive from it."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, get_args

from shimkit._core.window import Window

if TYPE_CHECKING:
    from shimkit._core.registry import Library

__all__ = ["Patch", "Seen", "Upstream", "Window"]

Upstream = Callable[..., Any]
Fix = Callable[..., Any]
Topic = Literal["resume", "rows", "shards", "metrics", ""]
_F = TypeVar("_F", bound=Fix)
_EVERY_RELEASE = Window("0")


class Seen(NamedTuple):
    """What one run of a reproducer saw. It raises if that is neither the fault nor health."""

    fault: bool
    text: str


class Target(NamedTuple):
    module: str
    attribute: str
    fix: Fix
    optional: bool = False
    outside: tuple[str, ...] = ()
    inside: tuple[str, ...] = ()


class Patch:
    """One fault and its cure. A patch file binds one of these to the name `PATCH`.

    On a build whose number does not settle the matter, the patch is applied, so it must be harmless
    on fixed code, or give a `probe`: a cheap look at the first target's module that says whether
    the fault is there. `topic` and `warns_only` say where and how `shimkit status` counts it.
    `group` is a name that switches it together with others. `requires` lists the ids of the patches
    without which this one does nothing: it is applied only while they are. `needs` lists the
    packages that only the reproducer imports. `modules_vary` says that each release has only some
    of the target modules.
    """

    library: "Library"  # Set by the registry.

    def __init__(
        self,
        id: str,
        *,
        symptom: str,
        cause: str,
        cure: str,
        window: Window = _EVERY_RELEASE,
        topic: Topic = "",
        warns_only: bool = False,
        group: str = "",
        upstream: str = "",
        opt_in: bool = False,
        probe: Callable[[Any], bool] | None = None,
        requires: tuple[str, ...] = (),
        needs: tuple[str, ...] = (),
        modules_vary: bool = False,
    ) -> None:
        for name in (id, group or id, *_ids(requires)):
            if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)+", name):
                raise ValueError(f"{name!r} must be lower-case words and hyphens, like 'team-fix'")
        if not isinstance(window, Window):
            raise TypeError(f"the window of {id} must be a Window, such as Window('1.0')")
        window.check()
        if topic not in get_args(Topic):
            raise ValueError(f"the topic of {id} must be one of {get_args(Topic)}, not {topic!r}")
        self.id = id
        self.symptom = symptom
        self.cause = cause
        self.cure = cure
        self.window = window
        self.topic = topic
        self.warns_only = warns_only
        self.group = group
        self.upstream = upstream
        self.opt_in = opt_in
        self.probe = probe
        self.requires = _ids(requires)
        self.needs = needs
        self.modules_vary = modules_vary
        self.targets: list[Target] = []
        self.modules: list[str] = []  # Of the targets, each once.
        self.reproduce: Callable[[], Seen] | None = None
        self.is_applied = False  # Kept by the engine.
        # Called when it goes off, for what it has set up while running. A step removes itself.
        self.undo_steps: dict[object, Callable[[], None]] = {}

    def wraps(
        self,
        module: str,
        attribute: str,
        *,
        optional: bool = False,
        outside: tuple[str, ...] = (),
        inside: tuple[str, ...] = (),
    ) -> Callable[[_F], _F]:
        """Declare `fix(upstream, ...)` as the wrapper of a function, or of a `Class.method`.

        `module` names the submodule that defines it. The parameters that the fix names must be
        upstream's, in order, or the target counts as moved. `optional` is for a target that only
        some releases of the window have. Where other patches wrap the same function and the order
        matters, name their ids: this wrapper runs `outside` (first in, last out) or `inside` them.
        """
        if not (isinstance(module, str) and isinstance(attribute, str)):
            raise TypeError(
                "wraps() takes names, such as wraps('json.encoder', 'JSONEncoder.encode')"
            )

        def declare(fix: _F) -> _F:
            self.targets.append(
                Target(module, attribute, fix, optional, _ids(outside), _ids(inside))
            )
            if module not in self.modules:
                self.modules.append(module)
            return fix

        return declare

    def reproducer(self, reproduce: Callable[[], Seen]) -> Callable[[], Seen]:
        """Declare the offline reproducer. It runs in a scratch folder, with the patch on or off."""
        self.reproduce = reproduce
        return reproduce

    def package_of(self, module: str) -> str:
        """Name the package whose version decides for a target, which may lie in a companion."""
        package = module.partition(".")[0]
        return package if package in self.library.packages else self.library.packages[0]


def _ids(given: tuple[str, ...] | str) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
