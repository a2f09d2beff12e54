"""Opens an entry of any released format. Nothing else knows format 1."""

from typing import Any

from shimkit._loaders import torchdata_state
from shimkit._loaders.position import (
    FORMAT,
    Entry,
    Layout,
    Position,
    Stamp,
    layout_in,
    new_entry,
    positions_in,
)

UNSTAMPED = Stamp(attempt="", save=-1)


def read_entry(saved: Any, way_round: str) -> Entry:
    """Return the entry in today's format, or raise `ValueError`."""
    version = saved.get("format") if isinstance(saved, dict) else None
    if version not in (1, FORMAT):
        raise ValueError(
            f"this checkpoint has shimkit loader format {version!r}, and this shimkit reads up to "
            f"format {FORMAT}. Upgrade shimkit, or {way_round}."
        )
    try:
        entry: Entry = saved if version == FORMAT else _from_format_1(saved)
        layout_in(entry), positions_in(entry)[0], entry["stamp"]["save"]
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(
            f"shimkit's entry in this checkpoint is damaged ({error!r}). Resume from an earlier "
            f"checkpoint, or {way_round}."
        ) from error
    return entry


def _from_format_1(saved: dict[str, Any]) -> Entry:
    old = saved["layout"]
    layout = Layout(
        ranks=old["world size"],
        workers=old["number of workers"],
        batch_size=old["batch size"] or 1,
        accumulation=old.get("number of accumulation steps", 1),
    )
    if "bookmark" in saved:  # One of Trainer's files. It does not say its rank.
        mark = saved["bookmark"]
        position = _position(0, mark["position"], layout.batch_size)._replace(
            epoch=saved["epoch"],
            extras={"transformers-seek": {"index": saved["index"], "checksums": mark["checksums"]}},
        )
        return new_entry(UNSTAMPED, layout, [position])
    ranks = saved.get("ranks", {"0": {"skip": 0}}).items()  # Trainer's layout file has none.
    return new_entry(UNSTAMPED, layout, [_position(int(r), p, layout.batch_size) for r, p in ranks])


def _position(rank: int, old: dict[str, Any], batch_size: int) -> Position:
    state = old.get("state")
    extras: dict[str, Any] = {}
    if "random" in old:
        extras |= dict.fromkeys(
            ("lightning-resume-random", "torchtitan-resume-random"), old["random"]
        )
    if "padding" in old:
        extras["accelerate-resume-ranks"] = old["padding"]
    if "has_left_pass" in old:
        extras["accelerate-resume-epoch"] = {"has_left_pass": True}
    has_ended = bool(state and state[torchdata_state.FINISHED])
    return Position(
        process=rank,
        rank=rank,
        epoch=old.get("epoch"),
        rows=(torchdata_state.batches_in(state or {}) + old["skip"]) * batch_size,
        has_ended=has_ended,
        state=state,
        rows_since_state=old["skip"] * batch_size,
        order={"RandomSampler.generator": old["order"]} if "order" in old else None,
        extras=extras,
    )
