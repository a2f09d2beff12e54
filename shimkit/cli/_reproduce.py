"""The process in which `shimkit check` runs one reproducer."""

import json
import sys
from pathlib import Path

from shimkit._core.patch import all_patches
from shimkit._core.status import record_of


def _observe(patch_id: str) -> tuple[str, str]:
    patch = next(patch for patch in all_patches() if patch.id == patch_id)
    try:
        seen = patch.reproduce()
        outcome, saw = "fault" if seen.fault else "healthy", seen.text
    except Exception as error:  # noqa: BLE001 - whatever it is, it is not evidence
        outcome, saw = "error", f"{type(error).__name__}: {error}"
    record = record_of(patch)
    return ("error", record.reason) if record.state == "failed" else (outcome, saw)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(_observe(sys.argv[1])))
