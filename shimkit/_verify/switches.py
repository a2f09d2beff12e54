"""The switches that might cure a failed check, and trying one for a while."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from shimkit._core.arming import ARMING
from shimkit._core.patch import Patch
from shimkit._core.registry import REGISTRY
from shimkit._core.settings import DISABLE, ENABLE
from shimkit._core.status import records


class Switch(NamedTuple):
    advice: str
    patches: list[Patch]

    @property
    def changes_rows(self) -> bool:
        return any(patch.topic != "resume" for patch in self.patches)


def switches() -> list[Switch]:
    """List what the user could turn on, the smallest change first.

    Only datasets' patches and the user's own can act here, as no trainer runs.
    """
    states = {record.id: record.state for record in records()}
    patches = [
        patch
        for patch in REGISTRY.all_patches()
        if patch.library.name == "datasets" or REGISTRY.is_outside(patch)
        if patch.library.name in sys.modules and not patch.warns_only
    ]
    groups: dict[str, list[Patch]] = {}
    for patch in patches:
        if patch.opt_in and states[patch.id] in ("opt-in", "disabled"):
            groups.setdefault(patch.group or patch.id, []).append(patch)
    disabled = [patch for patch in patches if states[patch.id] == "disabled" and not patch.opt_in]
    unset = f"Unsetting {DISABLE}"
    found = [Switch(unset, disabled)] if disabled else []
    for name in sorted(groups, key=lambda name: (name not in REGISTRY.groups(), name)):
        is_disabled = any(states[patch.id] == "disabled" for patch in groups[name])
        advice = f"{ENABLE}={name}" + (f", without {DISABLE}," if disabled or is_disabled else "")
        found.append(Switch(advice, groups[name] + disabled))
    return found


@contextlib.contextmanager
def switched_on(switch: Switch) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in (DISABLE, ENABLE)}
    try:
        ARMING.switch([patch.id for patch in switch.patches], on=True)
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        ARMING.follow_settings()
