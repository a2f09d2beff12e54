"""Takes the settings to processes that do not inherit this one's environment."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

_served: "dict[str, object]" = {}
# What a process calls once a carrier has changed its variables.
on_arrival: "list[Callable[[], None]]" = []


def install(carrier: str, module: "ModuleType", follow_settings: "Callable[[], None]") -> None:
    """Run `carrier`, a `module.function` of this package, once for each import of `module`."""
    on_arrival[:] = [follow_settings]
    spec = getattr(module, "__spec__", None)  # A reload keeps the module but brings a new spec.
    if carrier in _served and _served[carrier] is spec:
        return
    _served[carrier] = spec
    home, _, function = f"{__name__}.{carrier}".rpartition(".")
    try:
        __import__(home)
        getattr(sys.modules[home], function)(module)
    except Exception as error:  # noqa: BLE001 - a carrier must never break an import
        from shimkit._core.settings import warn_during_import

        warn_during_import(
            f"shimkit cannot pass its settings on through {module.__name__} ({error}). "
            "Set SHIMKIT_ACTIVE=1 and your other SHIMKIT_ variables in the workers' environment."
        )
