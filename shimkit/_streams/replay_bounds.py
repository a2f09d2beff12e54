"""Keeps a replay of a step's input from passing the saved position, and proves that it got there.

An input need not repeat. A filter that drops duplicates, whose set of seen rows was saved with the
checkpoint, rejects all that is replayed. Left alone, the replay would run on into new rows, the
filter would note them as seen, and they would be discarded. So no function of the user's is called
on a row beyond the saved position, but for those that upstream's own resume would read ahead.
"""

import copy
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from shimkit._streams.pipeline import (
    MODULE,
    SCALARS,
    State,
    is_a,
    nodes_sharing_state,
    running_inputs,
)
from shimkit._streams.side_table import SideTable

_ROWS_IN, _ROWS_OUT = "previous_state_example_idx", "num_examples_since_previous_state"
_BATCHES, _CHUNKS = "batch_idx", "num_chunks_since_previous_state"
_COUNTERS = ("shard_idx", "shard_example_idx", _ROWS_IN, _ROWS_OUT, _BATCHES, "repeat_index")

_Condition = Callable[[], bool]
_bounds_of: "SideTable[list[Bounds]]" = SideTable(list)


class PositionMissedError(Exception):
    """The input of a replay did not give what it gave before the save."""


def is_being_replayed(step: Any) -> bool:
    """Say whether a step further up is replaying its input, of which this step is a part."""
    return not all(bounds.is_lifted for bounds in _bounds_of.get(step) or ())


class Bounds:
    """Stops the functions in `source`, a tree of nodes for one replay, at the state `saved`.

    After a replay that has failed, they stay stopped: a prefetching thread may outlive it.
    """

    def __init__(self, source: Any, saved: State | None) -> None:
        self.is_lifted = False
        self._was_hit = False
        self._lock = threading.Lock()
        self._functions: list[tuple[Any, Callable[..., Any]]] = []
        if saved is not None:
            self._bound(source, saved, lambda: False)

    def lift(self) -> None:
        with self._lock:
            if self._was_hit:
                raise PositionMissedError
            self.is_lifted = True
        for step, function in self._functions:
            step.function = function

    def _bound(self, step: Any, saved: State, may_read_ahead: _Condition) -> None:
        *_, step = sharing = nodes_sharing_state(step)
        for each in sharing:
            _bounds_of[each].append(self)
        is_map = is_a(step, "MappedExamplesIterable")
        if is_map and step.function is not sys.modules[MODULE].identity_func:
            self._stop_function(step, saved, may_read_ahead)
        if saved.get("repeat_index"):  # All of its input has been read once.
            return
        live_states = saved.get("ex_iterables")
        for index, (child, state) in enumerate(_inputs_with_states(step, saved)):
            if "is_exhausted" in saved and saved["is_exhausted"][index]:
                continue
            if live_states:
                self._bound(child, live_states[index], may_read_ahead)
            elif state and "previous_states" in saved:
                self._bound(child, state, _has_delivered(child, state))
            elif state and saved.get("previous_state"):
                self._bound(child, state, _is_at_last_batch(step, saved))
            elif state:
                self._bound(child, state, may_read_ahead)

    def _stop_function(self, step: Any, saved: State, may_read_ahead: _Condition) -> None:
        function, is_async = step.function, _is_async(step)
        if is_async and step.batched:  # Its state does not say how many rows went in.
            return
        # A table is counted after the call, unless it is then handed on row by row.
        counts_late = bool(step.iter_arrow) and not saved["previous_state"]
        limit = _rows_done(saved, is_async) - counts_late

        def bounded(*args: Any, **kwargs: Any) -> Any:
            if _rows_done(step._state_dict, is_async) > limit and not may_read_ahead():
                with self._lock:
                    if not self.is_lifted:
                        self._was_hit = True
                        raise PositionMissedError
            return function(*args, **kwargs)

        async def bounded_later(*args: Any, **kwargs: Any) -> Any:
            return await bounded(*args, **kwargs)

        _set_for_this_pass(step, function=bounded_later if is_async else bounded)
        self._functions.append((step, function))


def _is_at_last_batch(step: Any, saved: State) -> _Condition:
    """A step that saves its input's state from before a batch has to read that batch again."""
    if _BATCHES in saved:
        # At most so many batches were made since. Rows that are not yet Arrow are a chunk each.
        since = saved[_CHUNKS] + 1 if step.ex_iterable.iter_arrow else 2
        return lambda: step._state_dict[_BATCHES] >= saved[_BATCHES] - since
    return lambda: _is_async(step) or step._state_dict[_ROWS_IN] >= saved[_ROWS_IN]


def _has_delivered(branch: Any, saved: State) -> _Condition:
    """From 5.0 on, an interleaving notes an input's state after each row, and then reads ahead."""
    reached = threading.Event()

    def state_dict() -> Any:
        snapshot = _copy(branch._state_dict)
        if has_arrived(branch, snapshot, saved, start=saved):
            reached.set()
            del branch.state_dict
        return snapshot

    _set_for_this_pass(branch, state_dict=state_dict)
    return reached.is_set


def _copy(state: Any) -> Any:
    """Over four times as fast as upstream's deep copy, which it takes after every row."""
    if type(state) is dict:
        return {k: v if type(v) in SCALARS else _copy(v) for k, v in state.items()}
    return copy.deepcopy(state)


def has_arrived(step: Any, now: State | None, saved: State | None, *, start: State | None) -> bool:
    """Say whether a replay from the state `start` has come to the state `saved`."""
    if not (now and saved):
        return not (now or saved)
    step = nodes_sharing_state(step)[-1]
    if _is_async(step):  # How far it reads ahead depends on timing.
        return bool(step.batched) or _rows_done(now, True) == _rows_done(saved, True)
    if any(now.get(name) != saved.get(name) for name in (*_COUNTERS, "is_exhausted")):
        return False
    # The first batch after a resume leaves an earlier state of the input than it did before.
    if start and _BATCHES in now and now[_BATCHES] <= start.get(_BATCHES, 0) + 1:
        return True
    if is_a(step, "TakeExamplesIterable") and now.get("taken") == step.n:
        return True  # It may or may not have read one row more.
    inputs = (_inputs_with_states(step, state or {}) for state in (now, saved, start))
    return all(
        has_arrived(child, its_now, its_saved, start=its_start)
        for (child, its_now), (_, its_saved), (_, its_start) in zip(*inputs, strict=False)
    )


def _inputs_with_states(step: Any, state: State) -> list[tuple[Any, State | None]]:
    """Pair each input with the state from which upstream would resume it."""
    inputs = [each for each in running_inputs(step) if hasattr(each, "_state_dict")]
    single = state.get("previous_state") or state.get("examples_iterable")
    states = state.get("previous_states") or state.get("ex_iterables") or [single] * len(inputs)
    return list(zip(inputs, states, strict=False))


def _rows_done(state: State, is_async: bool) -> int:
    return int(state[_ROWS_IN] + is_async * state[_ROWS_OUT])


def _is_async(step: Any) -> bool:
    return inspect.iscoroutinefunction(getattr(step, "function", None))


def _set_for_this_pass(step: Any, **attributes: Any) -> None:
    """The nodes of a pass share their `__dict__` with those of the dataset."""
    step.__dict__ = vars(step) | attributes
