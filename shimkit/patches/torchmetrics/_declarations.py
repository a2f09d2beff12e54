"""What a metric's class says of its states. All ranks read the same there, with data or without."""

import ast
import functools
import inspect
import re
import sys
import textwrap
from typing import Any

_REDUCTIONS = "torchmetrics.utilities.data"
_TAKES_ONLY_TENSORS = re.compile(r"(.*\.)?dim_zero_cat|torch\.(cat|concat|concatenate|[hv]?stack)")


def is_built_in(metric: Any) -> bool:
    """Say whether it is, or derives from, one of torchmetrics' own metrics."""
    # Its wrappers, and the base class, have no states of their own.
    return any(
        owner.__module__.startswith("torchmetrics.")
        and not owner.__module__.startswith(("torchmetrics.metric", "torchmetrics.wrappers"))
        for owner in type(metric).__mro__
    )


def is_declared_to_hold_tensors(metric: Any) -> bool:
    """Say whether the peers of a rank that holds no tensor can be expected to hold some."""
    import torch

    for name, reduction in metric._reductions.items():
        # All of torchmetrics' own reductions, such as "cat", take nothing but tensors.
        if reduction is torch.cat or getattr(reduction, "__module__", "") == _REDUCTIONS:
            return True
        if f"self.{name}" in _concatenated_in(type(metric).compute):
            return True
        for owner in type(metric).__mro__:
            if "Tensor" in _annotation_of(owner, name):
                return True
    return is_built_in(metric)


def _annotation_of(owner: type, name: str) -> str:
    if sys.version_info >= (3, 14):
        import annotationlib

        # Their values are computed on demand, and may need names that only a type checker has.
        return str(inspect.get_annotations(owner, format=annotationlib.Format.STRING).get(name))
    return str(inspect.get_annotations(owner).get(name))


@functools.lru_cache
def _concatenated_in(function: Any) -> set[str]:
    """Return the expressions that a function takes for lists of tensors without checking."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError, TypeError):
        return set()
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args]
    calls = [(ast.unparse(node.func), ast.unparse(node.args[0])) for node in nodes]
    if any(called in ("isinstance", "torch.is_tensor") for called, _ in calls):
        return set()
    return {argument for called, argument in calls if _TAKES_ONLY_TENSORS.fullmatch(called)}
