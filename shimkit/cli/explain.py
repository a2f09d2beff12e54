"""`shimkit explain`."""

from shimkit._core.patch import Patch
from shimkit._core.registry import REGISTRY
from shimkit._core.status import Record, records
from shimkit.cli._text import WIDTH, fill, selected_ids


def main(pattern: str) -> int:
    ids = sorted(selected_ids([pattern]))
    found = {record.id: record for record in records()}
    pages = {i: fill(why, "  Broken    ") for i, why in REGISTRY.broken_files.items()}
    pages |= {i: fill(why, "  Retired   ") for i, why in REGISTRY.catalogue.retired.items()}
    pages |= {p.id: _page(p, found[p.id]) for p in REGISTRY.all_patches() if p.id in ids}
    print("\n\n".join(f"{patch_id}\n{pages[patch_id]}" for patch_id in ids))
    return 0


def _page(patch: Patch, record: Record) -> str:
    fixed = f"fixed in {patch.window.fixed}" if patch.window.fixed else "not fixed upstream"
    switch = f"SHIMKIT_ENABLE={patch.id}" + (f", or the group {patch.group}" if patch.group else "")
    sections = {
        "Symptom": patch.symptom,
        "Cause": patch.cause,
        "Warning" if patch.warns_only else "Cure": patch.cure,
        "Wraps": ", ".join(dict.fromkeys(_breakable(target.attribute) for target in patch.targets)),
        "Requires": ", ".join(patch.requires),
        "Releases": f"{patch.library.name} {patch.window}; {fixed}",
        "Upstream": patch.upstream or "no report found",
        "Here": f"{record.state} ({record.reason})",
        "On": f"opt-in: {switch}" if patch.opt_in else "by default",
        "Off": f'SHIMKIT_DISABLE={patch.id} or shimkit.disable("{patch.id}")',
        "Proof": f"shimkit check {patch.id}" if patch.reproduce else "it has no reproducer",
    }
    return "\n".join(fill(text, f"  {title:<10}") for title, text in sections.items() if text)


def _breakable(name: str) -> str:
    """Let a `Class.method` that is longer than a line break at its dot."""
    return name.replace(".", " .") if len(name) > WIDTH - 13 else name
