"""`shimkit status`. It has to work where shimkit itself does not, so it imports little up here."""

import json
import sys
from dataclasses import asdict

from shimkit._core.status import records
from shimkit.cli._text import fill
from shimkit.cli.run import start_up_hook_works

_NO_HOOK = (
    "The start-up hook cannot run in this install: Python reads .pth files only in site-packages, "
    "not under --target or PYTHONPATH. Child processes are not armed unless you start the job with "
    "`shimkit run`."
)


def main(*, as_json: bool, show_all: bool) -> int:
    found = records()
    hook_note = [] if start_up_hook_works() else [fill(_NO_HOOK)]
    if as_json:
        print(json.dumps([asdict(record) for record in found], indent=2))
        print(*hook_note, end="\n" if hook_note else "", file=sys.stderr)
        return 0
    try:
        from shimkit.cli._status_text import paragraphs
    except Exception as error:  # noqa: BLE001 - the damage is what the user has to hear of
        print(fill(f"failed: shimkit cannot run here, and applies no patch ({error})."))
        return 0
    print("\n\n".join([*paragraphs(found, show_all=show_all), *hook_note]))
    return 0
