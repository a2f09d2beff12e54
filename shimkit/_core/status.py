"""Says what state each patch is in, and why. It also answers where shimkit cannot run."""

from dataclasses import dataclass, replace

from shimkit._core.arming import ARMING
from shimkit._core.errors import describe
from shimkit._core.registry import REGISTRY, Library

IN_FORCE = ("applied", "pending")


@dataclass(frozen=True)
class Record:
    id: str
    library: str
    version: "str | None"
    state: str
    reason: str


def records() -> "list[Record]":
    ARMING.catch_up()
    own = {record.id: record for each in REGISTRY.libraries() for record in _records_of(each)}
    found = [_with_requirements(patch_id, own) for patch_id in own]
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


def _with_requirements(patch_id: str, own: "dict[str, Record]") -> Record:
    """A patch's state is no better than those of the patches that it requires."""
    record, patch = own[patch_id], REGISTRY.loaded(patch_id)
    if patch is None or not patch.requires or record.state == "not-installed":
        return record
    for required in patch.requires if record.state in IN_FORCE else ():
        if required not in own:
            state, why = "disabled", "does not exist"
        elif REGISTRY.loaded(required) in (patch, *REGISTRY.dependants_of(patch_id)):
            state, why = "failed", "requires it in turn"
        else:
            state = _with_requirements(required, own).state
            why = "has failed" if state == "failed" else f"is {state}"
            if state in ("fixed-upstream", "not-affected", "not-installed"):
                from shimkit._core.states import MAY_BE_THERE

                state, why = "not-affected", f"{why}; {MAY_BE_THERE}"
        if state not in IN_FORCE:
            return replace(record, state=state, reason=f"requires {required}, which {why}")
    return replace(record, reason=f"{record.reason}; requires {', '.join(patch.requires)}")


def _is_absent(library: Library) -> bool:
    from importlib.util import find_spec

    try:
        return not any(map(find_spec, library.packages))
    except (ImportError, ValueError):
        return False
