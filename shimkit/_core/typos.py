"""Warns about variables, and items in them, that shimkit cannot understand."""

import os

from shimkit._core.registry import REGISTRY
from shimkit._core.settings import (
    ACTIVE,
    DISABLE,
    ENABLE,
    FALSE,
    PACKS,
    STRICT,
    TRUE,
    patterns_in,
    split_items,
    store,
    unknown_pattern_message,
    warn_during_import,
)

_VARIABLES = {
    name.removeprefix("SHIMKIT_"): name for name in (ACTIVE, DISABLE, ENABLE, PACKS, STRICT)
}


def check_variables() -> None:
    """What is wrong in our own variables is dropped, so that children do not warn again."""
    for name in list(os.environ):
        if name[:7].upper() == "SHIMKIT" and name not in _VARIABLES.values():
            _check_name(name)
    if not set(split_items(os.environ.get(STRICT, ""))) <= TRUE | FALSE:
        warn_during_import(
            f"{STRICT}={os.environ[STRICT]!r} is ignored: use 1/true/yes/on or 0/false/no/off"
        )
        del os.environ[STRICT]
    for variable in (DISABLE, ENABLE):
        _check_patterns(variable)


def _check_name(name: str) -> None:
    """Only a near miss is a typo: `SHIMKIT_VERSION` may well be the user's own."""
    import difflib

    word = name[7:].upper().strip("_")
    for nearest in difflib.get_close_matches(word, _VARIABLES, n=1, cutoff=0.7):
        warn_during_import(
            f"{name} is ignored; did you mean {_VARIABLES[nearest]}?", once_per_job=name
        )


def _check_patterns(variable: str) -> None:
    patterns = patterns_in(variable)
    unknown = [item for item in patterns if not REGISTRY.knows(item)]
    if REGISTRY.broken_packs:  # These may be its ids, and its own warning has been given.
        unknown = [item for item in unknown if _looks_like_ours(item)]
    for item in unknown:
        if item in TRUE:
            warn_during_import(
                f"{variable}={item} is ignored, and the default patches are on without it. The "
                "variable takes the opt-in patches to add, such as "
                f"{' or '.join([*sorted(REGISTRY.groups()), 'all'])}."
            )
        else:
            warn_during_import(f"{variable}: {unknown_pattern_message(item)}")
    if unknown:
        store(variable, [item for item in patterns if item not in unknown])


def _looks_like_ours(item: str) -> bool:
    return item in TRUE or REGISTRY.knows(f"{item.partition('-')[0]}-*")
