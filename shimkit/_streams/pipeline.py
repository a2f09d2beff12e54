"""The shape of a `datasets` pipeline: a tree of nodes, each with a live `_state_dict`.

A node that only passes rows on, such as a formatter or a shuffle, shares its child's dict.
"""

import copy
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from shimkit._core.patch import Window

MODULE = "datasets.iterable_dataset"
TRACKER = "https://github.com/huggingface/datasets"

State = dict[str, Any]
_NOT_POSITIONS = ("epoch", "bit_generator_state")


def since_oldest(last: str = "", fixed: str = "") -> Window:
    """Return the window of a fault that is older than the oldest release covered."""
    return Window("3.6.0", last, fixed, fault_is_older=True)


def is_a(node: Any, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(node).__mro__)


def children(node: Any) -> list[Any]:
    if getattr(node, "_interleaved", None) is not None:  # From 5.1 on, built for each pass.
        return [node._interleaved]
    return [node.ex_iterable] if hasattr(node, "ex_iterable") else getattr(node, "ex_iterables", [])


def nodes(root: Any) -> Iterator[Any]:
    yield root
    for child in children(root):
        yield from nodes(child)


def nodes_sharing_state(node: Any) -> list[Any]:
    """Return `node`, and the nodes below it that have the very same state dict."""
    below = [child for child in children(node) if child._state_dict is node._state_dict]
    return [node, *nodes_sharing_state(below[0])] if below else [node]


def relink(node: Any, linked: State) -> None:
    """Move the state of `node` into `linked`, the dict that the nodes above still look at."""
    if node._state_dict is not linked:
        linked.update(node._state_dict)
        for sharer in nodes_sharing_state(node):
            sharer._state_dict = linked


def shallow_copy(node: Any, **attributes: Any) -> Any:
    """Return a copy of `node` to run upstream's code on, with other inputs and the same state."""
    duplicate = object.__new__(type(node))
    # One by one: an object whose `__dict__` was touched is slower to read from, on every row.
    for name, value in (vars(node) | attributes).items():
        object.__setattr__(duplicate, name, value)
    return duplicate


def flatten(row_chunks: Iterable[Iterable[Any]]) -> Iterator[Any]:
    """Flatten without a Python call per row.

    Given a generator, nothing runs before the first row is asked for. Upstream relies on that: it
    makes an iterator first, and loads the state afterwards.
    """
    return itertools.chain.from_iterable(row_chunks)


def is_in_a_worker() -> bool:
    loaders = sys.modules.get("torch.utils.data")
    return loaders is not None and loaders.get_worker_info() is not None


def at_start(state: Any) -> bool:
    """Say whether every position in a state is zero."""
    if isinstance(state, dict):
        return all(at_start(value) for key, value in state.items() if key not in _NOT_POSITIONS)
    if isinstance(state, list):
        return all(map(at_start, state))
    return not isinstance(state, int) or state == 0


def fresh_state(dataset: Any) -> State:
    """Return the state at the start of the dataset's epoch, leaving a pass under way alone."""
    duplicate = shallow_copy(
        dataset, _ex_iterable=copy_nodes(dataset._ex_iterable), _starting_state_dict=None
    )
    duplicate._prepare_ex_iterable_for_iteration()
    return copy.deepcopy(duplicate._state_dict)  # type: ignore[no-any-return]


def copy_nodes(node: Any) -> Any:
    """Copy the tree of nodes, and nothing that they hold."""
    if hasattr(node, "ex_iterable"):
        return shallow_copy(node, ex_iterable=copy_nodes(node.ex_iterable))
    if hasattr(node, "ex_iterables"):
        return shallow_copy(node, ex_iterables=[copy_nodes(child) for child in node.ex_iterables])
    return shallow_copy(node)
