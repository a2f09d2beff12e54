"""Runs the reproducers on whatever is installed, and says what each result asks of a maintainer."""

import sys

from shimkit._core.patch import Patch, all_patches
from shimkit._core.status import record_of
from shimkit._core.window import is_newer
from shimkit.cli.check import check


def finding(patch: Patch) -> tuple[bool, str]:
    """Return whether there is something to do, and what."""
    record, result = record_of(patch), check(patch, timeout=600)
    if "target moved" in (result.on or ""):
        return True, str(result.on)
    if result.verdict == "not-needed":
        if record.state == "fixed-upstream" and patch.window.fixed:
            return False, f"fixed since {patch.window.fixed}"
        return True, "fixed upstream: close this window"
    if result.verdict != "fixed":
        return True, f"{result.verdict}: {result.reason} (off: {result.off}; on: {result.on})"
    if is_newer(record.version, patch.library.tested):
        return False, "still needed: test this release in the matrix"
    return False, "still needed"


def main(libraries: list[str]) -> int:
    needs_work = False
    for patch in all_patches():
        record = record_of(patch)
        if patch.library.name in libraries or (not libraries and record.state != "not-installed"):
            to_do, text = finding(patch)
            needs_work |= to_do
            print(f"{patch.id} on {record.version}: {text}", flush=True)
    return int(needs_work)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
