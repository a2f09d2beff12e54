"""A fork server's children get the environment that the server had when it started.

Every `Process` takes a copy of its parent's `_config` along, so an entry there reaches them all
without wrapping anything.
"""

import os

from shimkit._core.carriers import on_arrival

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Settings:
    """Pickles as the settings of that moment, and puts them in force where it is unpickled."""

    def __reduce__(self) -> "tuple[Any, ...]":
        from shimkit._core.settings import exported

        return _adopt, (exported(),)


def _adopt(variables: "dict[str, str]") -> _Settings:
    for name, value in variables.items():
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)
    for follow_settings in on_arrival:
        follow_settings()
    return _Settings()


def carry_to_processes(process: "Any") -> None:
    process.current_process()._config["shimkit"] = _Settings()
