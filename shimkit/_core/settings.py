"""What the user has switched on and off, and how they are warned.

The environment is the only store, so a child process inherits exactly what its parent has.
"""

import os
import sys

from shimkit._core.errors import ShimkitWarning
from shimkit._core.registry import REGISTRY, is_one_id, matches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from shimkit._core.patch import Patch

ACTIVE = "SHIMKIT_ACTIVE"
DISABLE = "SHIMKIT_DISABLE"
ENABLE = "SHIMKIT_ENABLE"
PACKS = "SHIMKIT_PACKS"
STRICT = "SHIMKIT_STRICT"
# Not for users: what a process has found out, so that its children need not.
PACK_FOLDERS = "_SHIMKIT_PACK_FOLDERS"
_WARNED_IN_JOB = "_SHIMKIT_WARNED"

TRUE = {"1", "true", "yes", "on"}
FALSE = {"0", "false", "no", "off"}
# Besides separators: what shells, YAML lists and word processors leave around an item.
_NOISE = str.maketrans(dict.fromkeys(",;'\"`[]\u2018\u2019\u201c\u201d\ufeff\u200b", " "))
_HYPHENS = str.maketrans(dict.fromkeys("_\u2011\u2013", "-"))

_warned: "set[str]" = set()
_parsed: "dict[str, tuple[str, set[str], list[str]]]" = {}


def split_items(text: str) -> "list[str]":
    """Split a hand-typed list into normalised items."""
    return text.lower().translate(_NOISE).translate(_HYPHENS).split()


def patterns_in(variable: str) -> "list[str]":
    """Return the patterns in `SHIMKIT_DISABLE` or `SHIMKIT_ENABLE`."""
    items = [item for item in split_items(os.environ.get(variable, "")) if item not in FALSE]
    # `SHIMKIT_ENABLE=1` more likely means "shimkit" than "every opt-in patch": it gets a warning.
    return ["all" if item in TRUE and variable == DISABLE else item for item in items]


def pack_names() -> "list[str]":
    return list(dict.fromkeys(os.environ.get(PACKS, "").translate(_NOISE).split()))


def is_disabled(patch_id: str, group: str = "") -> bool:
    return _is_listed(DISABLE, patch_id, group)


def is_wanted(patch: "Patch") -> bool:
    """Enabling a patch also asks for the opt-in patches that it requires."""
    if is_disabled(patch.id, patch.group):
        return False
    return not patch.opt_in or any(
        _is_listed(ENABLE, each.id, each.group) and not is_disabled(each.id, each.group)
        for each in (patch, *REGISTRY.dependants_of(patch.id))
    )


def _is_listed(variable: str, patch_id: str, group: str) -> bool:
    # Parsed once for each value: after a switch, a variable may list a hundred ids.
    text = os.environ.get(variable, "")
    if _parsed.get(variable, (None,))[0] != text:
        patterns = patterns_in(variable)
        _parsed[variable] = text, set(patterns), [each for each in patterns if not is_one_id(each)]
    _, names, globs = _parsed[variable]
    return patch_id in names or group in names or any(matches(glob, patch_id) for glob in globs)


def select(patterns: "Iterable[str]") -> "set[str]":
    """Return the ids that the arguments of a call name. A typo raises `ValueError`."""
    items: list[str] = []
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"expected a patch id or glob as a string, got {pattern!r}")
        items += split_items(pattern)
    if not items:
        raise ValueError("expected at least one patch id or glob, or 'all'")
    known = REGISTRY.known_ids()
    for item in items:
        if item not in known and not REGISTRY.knows(item):
            raise ValueError(unknown_pattern_message(item))
    return _expand(items)


def _expand(patterns: "list[str]") -> "set[str]":
    """An id that is unknown stays: it may be that of a pack which is missing here."""
    groups = REGISTRY.groups()
    wide = [each for each in patterns if each in groups or not is_one_id(each)]
    return set(patterns).difference(wide).union(*map(REGISTRY.matching_ids, wide))


def unknown_pattern_message(item: str) -> str:
    import difflib

    names = sorted(REGISTRY.known_ids() | REGISTRY.groups())
    if REGISTRY.knows(f"{item}-*"):
        nearest = [f"{item}-*"]
    elif len(item) > 2 and (containing := [name for name in names if item in name]):
        nearest = difflib.get_close_matches(item, containing, n=1, cutoff=0)
    else:
        nearest = difflib.get_close_matches(item, [*names, "all"], n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else "`shimkit explain all` lists them"
    return f"no patch matches {item!r}; {hint}"


def record_switch(ids: "set[str]", *, on: bool) -> None:
    for variable, is_added in ((ENABLE, on), (DISABLE, not on)):
        listed = _expand(patterns_in(variable))
        listed = listed | ids if is_added else listed - ids
        store(variable, ["all"] if listed == REGISTRY.known_ids() else sorted(listed))


def store(variable: str, items: "list[str]") -> None:
    if items:
        os.environ[variable] = ",".join(items)
    else:
        os.environ.pop(variable, None)


def exported() -> "dict[str, str]":
    """Return the variables that give another process our settings, whatever it had before."""
    names = (DISABLE, ENABLE, PACKS, STRICT, PACK_FOLDERS, _WARNED_IN_JOB)
    return {ACTIVE: "1", **{name: os.environ.get(name, "") for name in names}}


def is_strict() -> bool:
    return not TRUE.isdisjoint(split_items(os.environ.get(STRICT, "")))


def warn_once(message: str, *, key: str = "") -> None:
    """Issue a `ShimkitWarning` once per message (or `key`); in strict mode, always raise it."""
    if is_strict():
        raise ShimkitWarning(message)
    if (key or message) not in _warned:
        import warnings

        _warned.add(key or message)
        warnings.warn(message, ShimkitWarning, stacklevel=2)


def warn_during_import(message: str, *, key: str = "", once_per_job: str = "") -> None:
    """Warn without failing the import under `-W error`. Only strict mode raises.

    `once_per_job` is a word by which child processes know that this has been said.
    """
    said = os.environ.get(_WARNED_IN_JOB, "").split(",")
    if once_per_job and once_per_job in said and not is_strict():
        return
    try:
        warn_once(message, key=key)
    except ShimkitWarning:
        if is_strict():
            raise
        print(f"ShimkitWarning: {message}", file=sys.stderr)
    if once_per_job:
        store(_WARNED_IN_JOB, [word for word in [*said, once_per_job] if word])
