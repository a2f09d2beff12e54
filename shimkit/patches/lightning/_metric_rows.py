"""Tells whether the last row can be taken out of a torchmetrics update, and takes it out."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

# The first hands its rows back to the program, and the last counts updates. The two others are
# right as they are.
_LEFT_ALONE = {"CatMetric", "MaxMetric", "MinMetric", "Running"}
_REORDERS = re.compile("sort|shuffle|revers|randperm")
SCALAR = -1  # In place of a length.


def parts_of(metric: Any) -> list[Any]:
    """Return the metric itself, or those that a collection or a wrapper holds."""
    from torchmetrics import Metric

    return [each for each in metric.modules() if isinstance(each, Metric)]


def is_torchmetrics_own(metric: Any, method: str) -> bool:
    return str(getattr(type(metric), method).__module__).startswith("torchmetrics.")


def pools_rows(metric: Any) -> bool:
    """Say whether it pools all ranks' rows, so that no program can drop the padding afterwards."""
    parts = parts_of(metric)
    if any(kind.__name__ in _LEFT_ALONE for each in parts for kind in type(each).__mro__):
        return False
    with_states = [each for each in parts if each._reductions]
    return bool(with_states) and all(
        each._to_sync
        and each.process_group is None
        and (_reduces(each) or (is_torchmetrics_own(each, "compute") and not each.dist_sync_fn))
        for each in with_states
    )


def _reduces(metric: Any) -> bool:
    """A list, or a state without a reduction, is gathered for the code that computes."""
    states = metric._reductions.items()
    return all(reduce and not isinstance(getattr(metric, name), list) for name, reduce in states)


def may_reorder(collate: Any) -> bool:
    """Say whether a collate function names a sort or a shuffle, which would move the padding."""
    collate = getattr(collate, "func", collate)  # Of a partial.
    code = getattr(collate, "__code__", None) or getattr(collate.__call__, "__code__", None)
    return any(map(_REORDERS.search, code.co_names if code else ()))


def row_counts(argument: Any) -> set[int | None]:
    """Return the lengths in an argument. A flag has none, and None stands for an unknown one."""
    import torch

    if argument is None or isinstance(argument, bool | str):
        return set()
    if isinstance(argument, dict):
        return {count for each in argument.values() for count in row_counts(each)}
    if isinstance(argument, int | float):
        return {SCALAR}
    if torch.is_tensor(argument) and argument.layout == torch.strided and not argument.is_nested:
        return {len(argument) if argument.dim() else SCALAR}
    # A list of texts or of detections has rows. One of tensors may as well have columns.
    if type(argument) in (list, tuple) and not any(map(torch.is_tensor, argument)):
        return {len(argument)}
    return {None}


def without_last_row(argument: Any) -> Any:
    if isinstance(argument, Mapping):
        return {name: without_last_row(each) for name, each in argument.items()}
    return argument[:-1] if row_counts(argument) else argument


@contextlib.contextmanager
def states_kept(metric: Any) -> Iterator[None]:
    """Undo what the block adds to a metric's states."""
    saved = []
    for part in parts_of(metric):
        saved.append((part, "_update_count", part._update_count))
        for name in part._reductions:
            state = getattr(part, name)
            saved.append((part, name, state.copy() if isinstance(state, list) else state.clone()))
    yield
    for part, name, value in saved:
        setattr(part, name, value)
