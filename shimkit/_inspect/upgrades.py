"""Compares the release that saved a stream's state with the one that is installed."""

from shimkit._core.installed import find_copy
from shimkit._core.registry import REGISTRY
from shimkit._core.window import is_newer
from shimkit._inspect.checkpoint import Checkpoint, Verdict


def judge_upgrade(checkpoint: Checkpoint) -> None:
    if not any(each.check == "stream" for each in checkpoint.findings):
        return
    for library in REGISTRY.libraries():
        then = checkpoint.versions.get(library.name)
        copy = then and library.state_changes and find_copy(library, library.name)
        if not (then and copy and (now := copy.version)):
            continue
        if any(is_newer(each, then) != is_newer(each, now) for each in library.state_changes):
            checkpoint.find(
                "versions",
                Verdict.UNPROVEN,
                f"{library.name} {then} saved it, and {now} is installed here. Between those, the "
                "states of some streams fail to load, or resume at other rows.",
                f"Finish the epoch on {library.name} {then}.",
            )
