"""What the user has switched on and off.

The environment is the only store, so a child process inherits exactly what its parent has.
"""

import os

from shimkit._core.errors import ShimkitWarning
from shimkit._core.ids import known_ids, matching_ids, unknown_id_message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

ACTIVE = "SHIMKIT_ACTIVE"
DISABLE = "SHIMKIT_DISABLE"
ENABLE = "SHIMKIT_ENABLE"
STRICT = "SHIMKIT_STRICT"

_TRUE = {"1", "true", "yes", "on"}
_FALSE = {"0", "false", "no", "off"}
# Besides separators: what shells, YAML lists and word processors leave around an item.
_NOISE = ",;'\"`[]\u2018\u2019\u201c\u201d\ufeff\u200b"
_SPELLING = str.maketrans(dict.fromkeys(_NOISE, " ") | dict.fromkeys("_\u2011\u2013", "-"))

_warned: set[str] = set()


def split_items(text: str) -> list[str]:
    """Split a hand-typed list into normalised items."""
    return text.lower().translate(_SPELLING).split()


def select(patterns: "Iterable[str]") -> set[str]:
    """Return the ids that the arguments of a call name. A typo raises `ValueError`."""
    selected: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"expected a patch id or glob as a string, got {pattern!r}")
        for item in split_items(pattern):
            if not (ids := matching_ids(item)):
                raise ValueError(unknown_id_message(item))
            selected |= ids
    if not selected:
        raise ValueError("expected at least one patch id or glob, or 'all'")
    return selected


def listed_in(variable: str) -> set[str]:
    """Return the ids that `SHIMKIT_DISABLE` or `SHIMKIT_ENABLE` names."""
    return {patch_id for item in _items(variable) for patch_id in matching_ids(item)}


def record_switch(ids: set[str], *, on: bool) -> None:
    disabled, enabled = listed_in(DISABLE), listed_in(ENABLE)
    _store(DISABLE, disabled - ids if on else disabled | ids)
    _store(ENABLE, enabled | ids if on else enabled - ids)


def exported() -> dict[str, str]:
    """Return the variables that give another process our settings, whatever it had before."""
    return {ACTIVE: "1"} | {name: os.environ.get(name, "") for name in (DISABLE, ENABLE, STRICT)}


def is_strict() -> bool:
    return not _TRUE.isdisjoint(split_items(os.environ.get(STRICT, "")))


def warn_once(message: str, *, key: str = "") -> None:
    """Issue a `ShimkitWarning` once per message (or `key`); in strict mode, always raise it."""
    if is_strict():
        raise ShimkitWarning(message)
    if (key or message) not in _warned:
        import warnings

        _warned.add(key or message)
        warnings.warn(message, ShimkitWarning, stacklevel=2)


def check_variables() -> None:
    """Warn about what cannot be understood, then drop it so that children do not warn again."""
    if not set(split_items(os.environ.get(STRICT, ""))) <= _TRUE | _FALSE:
        warn_once(
            f"{STRICT}={os.environ[STRICT]!r} is ignored: use 1/true/yes/on or 0/false/no/off"
        )
        del os.environ[STRICT]
    for variable in (DISABLE, ENABLE):
        unknown = [item for item in _items(variable) if not matching_ids(item)]
        for item in unknown:
            warn_once(f"{variable}: {unknown_id_message(item)}")
        if unknown:
            _store(variable, listed_in(variable))


def _items(variable: str) -> list[str]:
    items = [item for item in split_items(os.environ.get(variable, "")) if item not in _FALSE]
    # `SHIMKIT_ENABLE=1` more likely means "shimkit" than "every opt-in patch": it gets a warning.
    return ["all" if item in _TRUE and variable == DISABLE else item for item in items]


def _store(variable: str, ids: set[str]) -> None:
    if ids:
        os.environ[variable] = "all" if ids == known_ids() else ",".join(sorted(ids))
    else:
        os.environ.pop(variable, None)
