"""What `shimkit status` tells a person: how well they are protected, and what they could change."""

from collections.abc import Iterator
from typing import NamedTuple

from shimkit._core.patch import Patch
from shimkit._core.registry import REGISTRY, Library, matches
from shimkit._core.states import MAY_BE_THERE
from shimkit._core.status import IN_FORCE, Record
from shimkit._core.window import is_newer, parse
from shimkit.cli._text import fill, paint

_TOPICS = {
    "resume": "Resuming",
    "rows": "Rows",
    "shards": "Shards",
    "metrics": "Metrics",
    "": "Other",
}
_NEEDED = (*IN_FORCE, "disabled", "opt-in", "failed")
_INDENT = " " * 10


class _Row(NamedTuple):
    record: Record
    patch: Patch


def paragraphs(found: list[Record], *, show_all: bool) -> Iterator[str]:
    present = [record for record in found if record.state != "not-installed"]
    patches = {patch.id: patch for patch in REGISTRY.all_patches()}
    rows = [_Row(record, patches[record.id]) for record in present if record.id in patches]
    libraries = [
        library
        for library in REGISTRY.libraries()
        if any(record.library == library.name for record in present)
    ]
    absent = [library.name for library in REGISTRY.libraries() if library not in libraries]
    if not present:
        yield fill(f"No library that shimkit patches is installed here: {', '.join(absent)}.")
        return
    if libraries:
        yield fill(", ".join(_heading(library, present) for library in libraries), "Installed: ")
        unloaded = [record for record in present if record.id not in patches]
        yield "\n".join(_summary(rows, is_complete=not unloaded))
        if any(row.record.state in IN_FORCE for row in rows):
            yield "This holds for a job that imports shimkit, or is started with `shimkit run`."
    if failed := [record for record in present if record.state == "failed"]:
        yield "\n".join(_failures(failed))
    if show_all:
        yield from (_table(library, present, patches) for library in libraries)
        if absent:
            yield fill(", ".join(absent), "Not installed: ")
    if advice := list(_advice(rows, has_failures=bool(failed), show_all=show_all)):
        yield "\n".join(advice)
    if not show_all:
        yield "`shimkit status --all` lists each patch, and `shimkit check` proves them here."


def _heading(library: Library, present: list[Record]) -> str:
    version = next(record.version for record in present if record.library == library.name)
    heading = f"{library.name} {version or '(version unknown)'}"
    if is_newer(version, library.tested):
        heading += f" (newer than {library.tested}, the newest release tested)"
    return heading


def _summary(rows: list[_Row], *, is_complete: bool) -> Iterator[str]:
    for topic, title in _TOPICS.items():
        own = [row for row in rows if row.patch.topic == topic]
        if not (own or topic):
            continue
        verdict, detail = _protection(own, is_complete=is_complete)
        lead = f"{title:<{len(_INDENT)}}"
        yield fill(verdict + detail, lead).replace(verdict, paint(verdict), 1)
        if "protected" in verdict and verdict != "not protected":
            for library in dict.fromkeys(row.patch.library for row in own):
                if use := library.not_covered.get(topic):
                    yield fill(f"not in {library.name}: {use}", _INDENT)
        if opt_in := [row.patch for row in own if row.record.state == "opt-in"]:
            switch, added = _switch_for(opt_in)
            yield fill(f"SHIMKIT_ENABLE={switch} would add {_count(added, 'patch')}", _INDENT)


def _protection(rows: list[_Row], *, is_complete: bool) -> tuple[str, str]:
    in_force = [row.patch for row in rows if row.record.state in IN_FORCE]
    warnings = sum(patch.warns_only for patch in in_force)
    cures = len(in_force) - warnings
    gaps = {
        "failed": [row for row in rows if row.record.state == "failed"],
        "switched off": [row for row in rows if row.record.state == "disabled"],
        "not for this release": list(filter(_is_uncovered, rows)),
    }
    untested = [row for row in rows if row.record.state in IN_FORCE and _is_untested(row)]
    warn = (
        f"{_count(warnings, 'more patch' if cures else 'patch')} only warn{'s' * (warnings == 1)}"
    )
    notes = [warn] if warnings else []
    notes += [f"{len(some)} {gap} ({_libraries(some)})" for gap, some in gaps.items() if some]
    notes += [f"{len(untested)} untested on this release ({_libraries(untested)})"] * bool(untested)
    notes += ["some patches could not be loaded"] * (not is_complete)
    detail = "".join(f"; {note}" for note in notes)
    has_gaps = any(gaps.values()) or not is_complete
    if cures:
        verdict = (
            "partly protected" if has_gaps else "perhaps protected" if untested else "protected"
        )
        return verdict, f" by {_count(cures, 'patch')}{detail}"
    if has_gaps:
        return "not protected", detail
    if warnings or any(row.record.state == "opt-in" for row in rows):
        return "no default cure applies", detail
    return "no known fault", " in what is installed"


def _is_uncovered(row: _Row) -> bool:
    """What needs a library that is absent, such as its kind of loader, cannot go wrong."""
    return MAY_BE_THERE in row.record.reason and "which is not-installed" not in row.record.reason


def _is_untested(row: _Row) -> bool:
    """Whether the patch's targets are still there shows only as the library is imported."""
    version, tested = row.record.version, row.patch.library.tested
    return is_newer(version, tested) or bool(tested and parse(version) is None)


def _libraries(rows: list[_Row]) -> str:
    return ", ".join(dict.fromkeys(row.record.library for row in rows))


def _switch_for(patches: list[Patch]) -> tuple[str, int]:
    """Return the one pattern to recommend for these opt-in patches, and how many it adds."""
    groups = [patch.group for patch in patches if patch.group]
    if groups:
        group = max(groups, key=groups.count)
        return group, groups.count(group)
    ids = [patch.id for patch in patches]
    glob = "*-" + ids[0].partition("-")[2]
    if len(ids) > 1 and all(matches(glob, patch_id) for patch_id in ids):
        return f"'{glob}'", len(ids)
    return ",".join(ids), len(ids)


def _failures(failed: list[Record]) -> Iterator[str]:
    for reason in dict.fromkeys(record.reason for record in failed):
        ids = ", ".join(record.id for record in failed if record.reason == reason)
        yield fill(f"{ids}: {reason}", f"{'failed':<10}").replace("failed", paint("failed"), 1)


def _table(library: Library, present: list[Record], patches: dict[str, Patch]) -> str:
    lines = [_heading(library, present)]
    for record in present:
        if record.library == library.name:
            patch = patches.get(record.id)
            kind = " (warns only)" if patch and patch.warns_only else ""
            reason = record.reason.removeprefix("applies on import; ")
            text = fill(f"{record.id}{kind}: {record.state}; {reason}", "  ")
            text = text.replace("\n", "\n    ").replace(
                f" {record.state};", f" {paint(record.state)};"
            )
            lines += [text, *([fill(patch.symptom, " " * 6)] if patch else [])]
    return "\n".join(lines)


def _advice(rows: list[_Row], *, has_failures: bool, show_all: bool) -> Iterator[str]:
    needed = [row for row in rows if row.record.state in _NEEDED]
    uncovered = list(filter(_is_uncovered, rows))
    if not (needed or uncovered or has_failures):
        yield "Nothing here needs shimkit any more: it can be removed."

    for record in (row.record for row in rows if not show_all):
        if record.reason.startswith("requires ") and record.state != "failed":
            yield fill(f"{record.id} is off: it {record.reason}.", "- ")

    def named(some: list[_Row]) -> str:
        return ", ".join(row.patch.id for row in some) if show_all else _count(len(some), "patch")

    for library in REGISTRY.libraries():
        own = [row for row in uncovered if row.patch.library is library]
        if own := [row for row in own if not row.record.reason.startswith("requires ")]:
            yield fill(
                f"{library.name} {own[0].record.version} is outside the releases covered by "
                f"{named(own)}, so it may have faults that shimkit does not mend.",
                "- ",
            )
        own = [row for row in needed if row.patch.library is library and row.patch.window.fixed]
        fixes = sorted({row.patch.window.fixed for row in own}, key=lambda v: parse(v) or 0)
        for index, release in enumerate(fixes if show_all else fixes[-1:]):
            retired = [row for row in own if row.patch.window.fixed == release] if show_all else own
            also = "also " if index else ""
            text = f"Upgrading {library.name} to {release} would {also}retire {named(retired)}."
            yield fill(text + _checkpoint_caution(library, own[0].record.version, release), "- ")
    if unfixed := [row for row in needed if not row.patch.window.fixed]:
        yield fill(f"No release yet has the fix for {named(unfixed)}.", "- ")


def _checkpoint_caution(library: Library, installed: str | None, release: str) -> str:
    crossed = [
        change
        for change in library.state_changes
        if not is_newer(change, release)
        and (not parse(installed) or is_newer(change, installed or ""))
    ]
    if not crossed:
        return ""
    return (
        f" From {crossed[0]} on, some checkpoints saved now fail to load or resume at other rows, "
        "with or without shimkit, so finish running jobs first."
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "es")
