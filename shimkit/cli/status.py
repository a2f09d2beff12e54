"""`shimkit status`."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict

from packaging.version import Version

from shimkit._core.libraries import LIBRARIES
from shimkit._core.patch import all_patches
from shimkit._core.status import Record, records
from shimkit._core.window import is_newer
from shimkit.cli._text import fill, paint
from shimkit.cli.run import start_up_hook_works

_NEEDED = ("applied", "pending", "disabled", "opt-in", "failed")
_NO_HOOK = (
    "The start-up hook cannot run in this install: Python reads .pth files only in site-packages, "
    "not under --target or PYTHONPATH. Child processes are not armed unless you start the job with "
    "`shimkit run`."
)


def main(*, as_json: bool) -> int:
    found = records()
    hook_note = [] if start_up_hook_works() else [fill(_NO_HOOK)]
    if as_json:
        print(json.dumps([asdict(record) for record in found], indent=2))
        print(*hook_note, end="\n" if hook_note else "", file=sys.stderr)
    else:
        print("\n\n".join([*_tables(found), *hook_note, "\n".join(_advice(found))]))
    return 0


def _tables(found: list[Record]) -> Iterator[str]:
    absent = []
    for library in LIBRARIES:
        rows = [r for r in found if r.library == library.name and r.state != "not-installed"]
        if not rows:
            absent.append(library.name)
            continue
        version = rows[0].version
        heading = f"{library.name} {version or '(version unknown)'}"
        if is_newer(version, library.tested):
            heading += f" (newer than {library.tested}, the newest release tested)"
        width = max(len(row.id) for row in rows)
        lines = [heading]
        for row in rows:
            lead = f"  {row.id:<{width}}  {row.state:<16}"
            text = fill(row.reason.removeprefix("applies on import; "), lead)
            lines.append(f"  {row.id:<{width}}  {paint(row.state, 16)}{text[len(lead) :]}")
        yield "\n".join(lines)
    if absent:
        yield fill(", ".join(absent), "Not installed: ")


def _advice(found: list[Record]) -> Iterator[str]:
    needed = {record.id for record in found if record.state in _NEEDED}
    if not needed:
        yield "Nothing here needs shimkit any more: it can be removed."
        return
    patches = [patch for patch in all_patches() if patch.id in needed]
    for library in LIBRARIES:
        own = [patch for patch in patches if patch.library is library]
        fixes = sorted({patch.window.fixed for patch in own} - {""}, key=Version)
        for index, release in enumerate(fixes):
            ids = ", ".join(patch.id for patch in own if patch.window.fixed == release)
            also = "also " if index else ""
            yield fill(f"Upgrading {library.name} to {release} would {also}retire {ids}.", "- ")
    if unfixed := [patch.id for patch in patches if not patch.window.fixed]:
        yield fill(f"No upgrade retires {', '.join(unfixed)}.", "- ")
