import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from shimkit._streams.pipeline import MODULE, TRACKER, is_a, since_oldest
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-column-lengths",
    topic="rows",
    symptom="A batched map() that changes the length of one column and keeps another pairs inputs "
    "with the wrong labels.",
    cause="Only the columns that the function returns are checked to be equally long.",
    cure="Raises ValueError, as 5.0.1 does, unless the next step drops the kept column.",
    window=since_oldest("5.0.0", fixed="5.0.1"),
    upstream=f"{TRACKER}/pull/8332",
)

_Batch = Mapping[str, Any]
# For a map that is about to run: whether the step after it drops a column.
_is_dropped_after: "WeakKeyDictionary[Any, Callable[[str], bool]]" = WeakKeyDictionary()


class _CheckedMap:
    """Has the very attributes of a map, but for its function, which is given the whole batch."""

    __slots__ = ("__dict__", "_state_dict", "ex_iterable", "function", "input_columns")

    def __init__(self, step: Any) -> None:
        is_dropped = _is_dropped_after.pop(step, lambda column: False)

        def call(batch: _Batch, /, *args: Any, **kwargs: Any) -> Any:
            names = step.input_columns
            inputs = [batch] if names is None else [batch[name] for name in names]
            return step.function(*inputs, *args, **kwargs)

        def checked(batch: _Batch, /, *args: Any, **kwargs: Any) -> Any:
            return _check(step, is_dropped, dict(batch), call(batch, *args, **kwargs))

        async def checked_later(batch: _Batch, /, *args: Any, **kwargs: Any) -> Any:
            return _check(step, is_dropped, dict(batch), await call(batch, *args, **kwargs))

        self.__dict__ = vars(step)
        self._state_dict, self.ex_iterable = step._state_dict, step.ex_iterable
        self.function = checked_later if inspect.iscoroutinefunction(step.function) else checked
        self.input_columns = None


def _check(step: Any, is_dropped: Callable[[str], bool], inputs: _Batch, outputs: Any) -> Any:
    removed = step.remove_columns or ()
    made = [name for name in outputs or () if name not in removed] or list(outputs or ())
    rows = len(outputs[made[0]]) if made else 0
    if not rows:  # A batch that is dropped whole pairs nothing.
        return outputs
    kept = {name: column for name, column in inputs.items() if name not in removed}
    lengths = {name: len(column) for name, column in kept.items() if name not in outputs}
    wrong = {name: length for name, length in lengths.items() if length != rows}
    # The first column decides how many rows come out.
    if wrong and (next(iter(kept)) in wrong or not all(map(is_dropped, wrong))):
        raise ValueError(
            f"Column lengths mismatch: a batched map() returned {rows} values for {made[0]!r}, but "
            f"keeps input columns of other lengths, {wrong}, so rows would be paired wrongly. "
            f"Return those columns too, or pass remove_columns={list(wrong)}. "
            f"(SHIMKIT_DISABLE={PATCH.id} turns this check off.)"
        )
    return outputs


_NEED_A_REAL_MAP = ("datasets-async-map-resume", "datasets-filter-resume", "datasets-map-resume")


@PATCH.wraps(MODULE, "MappedExamplesIterable._iter", inside=_NEED_A_REAL_MAP)
def check_each_batch(upstream: Upstream, self: Any) -> Any:
    if self.remove_columns and self.function is sys.modules[MODULE].identity_func:
        _tell_map_below(self, self.remove_columns.__contains__)
    is_batched_map = self.batched and not is_a(self, "FilteredExamplesIterable")
    return upstream(_CheckedMap(self) if is_batched_map else self)


@PATCH.wraps(MODULE, "SelectColumnsIterable.__iter__")
def note_selection(upstream: Upstream, self: Any) -> Any:
    selected = self.column_names
    _tell_map_below(self, lambda column: column not in selected)
    return upstream(self)


def _tell_map_below(step: Any, is_dropped: Callable[[str], bool]) -> None:
    below = step.ex_iterable
    while is_a(below, "FormattedExamplesIterable"):
        below = below.ex_iterable
    if getattr(below, "batched", False):
        _is_dropped_after[below] = is_dropped


@PATCH.reproducer
def shorten_one_column() -> Seen:
    from shimkit._rigs.streams import source

    stream = source().map(lambda batch: {"i": batch["i"][::2]}, batched=True, batch_size=6)
    try:
        mispaired = [row for row in stream if row["g"] != row["i"] // 3]
    except ValueError as error:
        if "Column lengths mismatch" not in str(error):
            raise
        return Seen(False, "ValueError: Column lengths mismatch")
    return Seen(True, f"{len(mispaired)} rows get the label of another row")
