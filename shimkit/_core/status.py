"""Says what state each patch is in, and why. It also answers where shimkit cannot run."""

from dataclasses import dataclass

from shimkit._core.arming import ARMING
from shimkit._core.errors import describe
from shimkit._core.registry import REGISTRY, Library


@dataclass(frozen=True)
class Record:
    id: str
    library: str
    version: "str | None"
    state: str
    reason: str


def records() -> "list[Record]":
    ARMING.catch_up()
    found = [record for library in REGISTRY.libraries() for record in _records_of(library)]
    packs = REGISTRY.broken_packs.items()
    return found + [Record(name, name, None, "failed", reason) for name, reason in packs]


def _records_of(library: Library) -> "list[Record]":
    ids = REGISTRY.ids_of(library)
    try:
        engine = ARMING.engine()
        from shimkit._core.states import states_of

        states = states_of(library, engine, ARMING.failure)
    except Exception as error:  # noqa: BLE001 - this is the answer that the user came for
        if _is_absent(library):
            return [
                Record(i, library.name, None, "not-installed", "the library is absent") for i in ids
            ]
        return [Record(i, library.name, None, "failed", describe(error)) for i in ids]
    return [Record(patch_id, library.name, *states[patch_id]) for patch_id in ids]


def _is_absent(library: Library) -> bool:
    from importlib.util import find_spec

    try:
        return not any(map(find_spec, library.packages))
    except (ImportError, ValueError):
        return False
