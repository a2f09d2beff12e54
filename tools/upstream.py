"""Runs the reproducers on whatever is installed, and says what each result asks of a maintainer."""

import sys

from shimkit._core.patch import Patch
from shimkit._core.registry import REGISTRY
from shimkit._core.status import Record, records
from shimkit._core.window import is_newer
from shimkit.cli.check import Result, check


def finding(patch: Patch, record: Record, result: Result) -> tuple[bool, str]:
    """Return whether there is something to do, and what."""
    if "target moved" in (result.on or ""):
        return True, str(result.on)
    if result.verdict == "not-needed":
        if record.state == "fixed-upstream" and patch.window.fixed:
            return False, f"fixed since {patch.window.fixed}"
        return True, "fixed upstream: close this window"
    if result.verdict == "skipped" and record.state in ("fixed-upstream", "not-affected"):
        return False, result.reason
    if result.verdict != "fixed":
        return True, f"{result.verdict}: {result.reason} (off: {result.off}; on: {result.on})"
    if is_newer(record.version, patch.library.tested):
        return False, "still needed: test this release in the matrix"
    return False, "still needed"


def main(libraries: list[str]) -> int:
    needs_work = False
    patches = {patch.id: patch for patch in REGISTRY.all_patches()}
    chosen = [
        record
        for record in records()
        if record.library in libraries or (not libraries and record.state != "not-installed")
    ]
    for record, result in zip(chosen, check(chosen, timeout=600), strict=True):
        to_do, text = finding(patches[record.id], record, result)
        needs_work |= to_do
        print(f"{record.id} on {record.version}: {text}", flush=True)
    return int(needs_work)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
