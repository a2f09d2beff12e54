"""Tells whether the last row can be taken out of a torchmetrics update, and takes it out."""

import contextlib
import pickle
import re
from collections.abc import Mapping
from typing import Any

_LEFT_ALONE = {
    *("BERTScore", "CatMetric"),  # They hand their rows back to the program.
    *("MaxMetric", "MinMetric"),  # They are right as they are.
    "Running",  # It counts updates.
}
# With one of these settings, too, a result has one entry a row.
_PER_ROW = {
    "multidim_average": ("samplewise",),
    "reduction": ("none", None),
    "return_contrast_sensitivity": (True,),
    "return_full_image": (True,),
    "return_sentence_level_score": (True,),
}
# What torchmetrics and torch keep in every metric, and change in an update or cannot pickle.
_BOOKKEEPING = {"update", "compute", "_computed", "_forward_cache", "_update_count", "_modules"}
_REORDERS = re.compile("sort|shuffle|revers|randperm")
SCALAR = -1  # In place of a length.
States = list[tuple[Any, str, Any]]  # A metric, the name of a state, and its value.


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
        each._to_sync and each.process_group is None and (_reduces(each) or _is_known_to_pool(each))
        for each in with_states
    )


def _reduces(metric: Any) -> bool:
    """A list, or a state without a reduction, is gathered for the code that computes."""
    states = metric._reductions.items()
    return all(reduce and not isinstance(getattr(metric, name), list) for name, reduce in states)


def _is_known_to_pool(metric: Any) -> bool:
    is_per_row = any(getattr(metric, name, ...) in values for name, values in _PER_ROW.items())
    return is_torchmetrics_own(metric, "compute") and not (metric.dist_sync_fn or is_per_row)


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


def states_of(metric: Any) -> States:
    names = [(part, n) for part in parts_of(metric) for n in ("_update_count", *part._reductions)]
    return [(part, name, getattr(part, name)) for part, name in names]


def set_states(states: States, *, as_copies: bool = False) -> None:
    import torch

    with torch.inference_mode(False):  # Or a copy could not be updated after the evaluation.
        for part, name, value in states:
            is_copied = as_copies and not isinstance(value, int)
            copy = list if isinstance(value, list) else torch.clone
            setattr(part, name, copy(value) if is_copied else value)


def notes_of(parts: list[Any]) -> list[bytes]:
    """Return what metrics hold beside their states, which no update of ours can take back."""
    notes = []
    for part in parts:
        for name in sorted(vars(part).keys() - _BOOKKEEPING - part._reductions.keys()):
            with contextlib.suppress(Exception):
                notes.append(pickle.dumps(vars(part)[name]))
    return notes
