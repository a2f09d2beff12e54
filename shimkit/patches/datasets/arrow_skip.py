import itertools
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from shimkit._streams.mended_pass import mark_state, pass_of, track_passes
from shimkit._streams.pipeline import MODULE, TRACKER, flatten, is_a, shallow_copy
from shimkit._streams.steps import SKIP, is_skip_or_take
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "datasets-arrow-skip",
    topic="rows",
    symptom="skip(n) over Arrow or Parquet data yields skipped rows if n reaches the end of the "
    "first table. After a shuffle, it skips one row at most.",
    cause="A table that is skipped whole is then also taken for the one in which the skip ends.",
    cure="Drops those tables before the skip step sees them.",
    window=Window("4.8.0", "4.8.5", fixed="5.0.0"),
    upstream=f"{TRACKER}/pull/8236",
)

track_passes(
    PATCH, lambda step: is_skip_or_take(step) and is_a(step, SKIP) and bool(step.iter_arrow)
)


@PATCH.wraps(MODULE, f"{SKIP}._iter_arrow")
def drop_whole_tables(upstream: Upstream, self: Any) -> Any:
    return flatten(_tables(upstream, self))


def _tables(upstream: Upstream, skip: Any) -> Iterator[Iterable[Any]]:
    state = skip._state_dict or {"skipped": 0}
    tables, may_mend = skip.ex_iterable.iter_arrow(), False
    for key, table in tables:
        if len(table) == 0:
            continue
        is_skipped_whole = state["skipped"] + len(table) <= skip.n
        if not (is_skipped_whole and (may_mend := may_mend or _may_mend(skip))):
            rest = itertools.chain([(key, table)], tables)
            source = SimpleNamespace(iter_arrow=rest.__iter__)
            yield upstream(shallow_copy(skip, ex_iterable=source, _state_dict=state))
            return
        state["skipped"] += len(table)


def _may_mend(skip: Any) -> bool:
    this_pass, loaded = pass_of(skip)
    if this_pass is None:
        return True
    # A position from before this skip began is the same in both streams.
    if loaded.get("skipped") and not this_pass.may_mend(PATCH):
        return False
    mark_state(this_pass.dataset, PATCH)
    return True


@PATCH.reproducer
def skip_past_the_first_table() -> Seen:
    from shimkit._rigs.shares import count_rows
    from shimkit._rigs.streams import ROWS, numbers, source

    return count_rows([numbers(source(4).skip(13))], ROWS - 13)
