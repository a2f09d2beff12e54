"""The shape of a `datasets` pipeline: a tree of nodes, each with a live `_state_dict`.

A node that only passes rows on, such as a formatter or a shuffle, shares its child's dict.
"""

import copy
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from shimkit._core.patch import Window
from shimkit._streams.marks import State as State
from shimkit._streams.marks import read_marks

MODULE = "datasets.iterable_dataset"
TRACKER = "https://github.com/huggingface/datasets"
CONCATENATION = "VerticallyConcatenatedMultiSourcesExamplesIterable"
SCALARS = frozenset({int, str, bool, float, type(None)})

_NOT_POSITIONS = ("epoch", "bit_generator_state", "shimkit")
# What upstream sets on a node as a pass starts, and the links to the node's inputs.
_PER_PASS = ("_state_dict", "_original_state_dict", "_interleaved", "ex_iterable", "ex_iterables")


def since_oldest(last: str = "", fixed: str = "", fault_since: str = "") -> Window:
    """Return the window of a fault that is older than the oldest release covered."""
    return Window("3.6.0", last, fixed, fault_is_older=True, fault_since=fault_since)


def is_a(node: Any, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(node).__mro__)


def inputs(step: Any) -> list[Any]:
    return [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])


def running_inputs(step: Any) -> list[Any]:
    """From 5.1 on, a step may read from another input than its own, built for each pass."""
    return inputs(step) if getattr(step, "_interleaved", None) is None else [step._interleaved]


def steps(root: Any) -> Iterator[Any]:
    """Walk a pipeline, each step before its inputs."""
    waiting = [root]  # Nested generators would cost a call for each level, at each step.
    while waiting:
        step = waiting.pop()
        yield step
        waiting += inputs(step)[::-1]


def nodes_sharing_state(node: Any) -> list[Any]:
    """Return `node`, and the nodes below it that have the very same state dict."""
    state = node._state_dict
    below = [each for each in running_inputs(node) if getattr(each, "_state_dict", ()) is state]
    return [node, *nodes_sharing_state(below[0])] if below else [node]


def relink(node: Any, linked: State) -> None:
    """Move the state of `node` into `linked`, the dict that the nodes above still look at."""
    if node._state_dict is not linked:
        linked.update(node._state_dict)
        for sharer in nodes_sharing_state(node):
            sharer._state_dict = linked


def shallow_copy(node: Any, **attributes: Any) -> Any:
    """Return a copy of `node` to run upstream's code on, with other inputs and the same state."""
    if isinstance(node, _PassView):
        attributes = {n: getattr(node, n) for n in _PER_PASS if hasattr(node, n)} | attributes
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


def worker_info() -> Any:
    """Return torch's record of this DataLoader worker, or None outside one."""
    loaders = sys.modules.get("torch.utils.data")
    return loaders and loaders.get_worker_info()


def at_start(state: Any) -> bool:
    """Say whether every position in a state is zero."""
    if isinstance(state, dict):
        positions = [value for key, value in state.items() if key not in _NOT_POSITIONS]
        return at_start(positions) and at_start(list(read_marks(state).values()))
    if isinstance(state, list):
        return all(map(at_start, state))
    return not isinstance(state, int) or state == 0


def source_states(state: Any) -> Iterator[State]:
    """Yield the part of a state that belongs to each source, leaving out steps' own snapshots."""
    if isinstance(state, dict):
        if "shard_example_idx" in state:
            yield state
        for part in state.get("ex_iterables") or [state.get("examples_iterable")]:
            yield from source_states(part)


def fresh_state(dataset: Any) -> State:
    """Return the state at the start of the dataset's epoch, leaving a pass under way alone."""
    duplicate = shallow_copy(
        dataset, _ex_iterable=copy_nodes(dataset._ex_iterable), _starting_state_dict=None
    )
    duplicate._prepare_ex_iterable_for_iteration()
    return copy.deepcopy(duplicate._state_dict)  # type: ignore[no-any-return]


class _PassView:
    """A node that shares every attribute with another, except those in `_PER_PASS`."""

    __slots__ = ()


def view_nodes(node: Any) -> Any:
    """Return the tree of nodes for one pass: another pass cannot replace its state dicts.

    Anything else that is set on a node, such as new `probabilities`, shows in its view too.
    """
    if not hasattr(node, "_state_dict"):  # No node, though a user's own keeps it as its input.
        return node
    view: Any = object.__new__(_view_class(node.__class__))
    # Slots go before the instance dict, so sharing that dict costs no call on a read.
    view.__dict__ = attributes = node.__dict__
    if "kwargs" in attributes and type(node).__module__ == MODULE:
        view._state_dict = node._state_dict  # A source. There may be 10,000, and this is quicker.
        return view
    if isinstance(node, _PassView):
        attributes = {name: getattr(node, name) for name in _PER_PASS if hasattr(node, name)}
    for name in _PER_PASS:
        if name in attributes:
            setattr(view, name, attributes[name])
    if "ex_iterable" in attributes:
        view.ex_iterable = view_nodes(view.ex_iterable)
    elif "ex_iterables" in attributes:
        view.ex_iterables = list(map(view_nodes, view.ex_iterables))
    return view


@functools.cache
def _view_class(node_class: type) -> type:
    if issubclass(node_class, _PassView):
        return node_class
    # Upstream writes the class's name into the state. A class attribute must stay in sight.
    slots = [name for name in _PER_PASS if not hasattr(node_class, name)]
    return type(node_class.__name__, (node_class, _PassView), {"__slots__": slots})


def copy_nodes(node: Any) -> Any:
    """Copy the tree of nodes, and nothing that they hold."""
    if hasattr(node, "ex_iterable"):
        return shallow_copy(node, ex_iterable=copy_nodes(node.ex_iterable))
    if hasattr(node, "ex_iterables"):
        return shallow_copy(node, ex_iterables=[copy_nodes(child) for child in node.ex_iterables])
    return shallow_copy(node)
