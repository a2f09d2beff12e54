"""`shimkit explain`."""

from shimkit._core.patch import Patch, all_patches
from shimkit._core.status import record_of
from shimkit.cli._text import fill, selected_ids
from shimkit.patches import RETIRED


def main(pattern: str) -> int:
    ids = sorted(selected_ids([pattern]))
    pages = {patch.id: _page(patch) for patch in all_patches() if patch.id in ids}
    pages |= {patch_id: fill(why, "  Retired   ") for patch_id, why in RETIRED.items()}
    print("\n\n".join(f"{patch_id}\n{pages[patch_id]}" for patch_id in ids))
    return 0


def _page(patch: Patch) -> str:
    record = record_of(patch)
    fixed = f"fixed in {patch.window.fixed}" if patch.window.fixed else "not fixed upstream"
    sections = {
        "Symptom": patch.symptom,
        "Cause": patch.cause,
        "Cure": patch.cure,
        "Wraps": ", ".join(dict.fromkeys(target.attribute for target in patch.targets)),
        "Releases": f"{patch.library.name} {patch.window}; {fixed}",
        "Upstream": patch.upstream or "no report found",
        "Here": f"{record.state} ({record.reason})",
        "On": f"opt-in: SHIMKIT_ENABLE={patch.id}" if patch.opt_in else "by default",
        "Off": f'SHIMKIT_DISABLE={patch.id} or shimkit.disable("{patch.id}")',
        "Proof": f"shimkit check {patch.id}",
    }
    return "\n".join(fill(text, f"  {title:<10}") for title, text in sections.items())
