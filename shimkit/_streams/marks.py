"""A mark is what a patch remembers about one node of a pipeline, beyond upstream's state.

Upstream's nodes take snapshots of their input's state dict and go back to them, and a mark has to
go along. So it must be inside that dict, without changing it for a program that reads, compares,
hashes or pickles the dict. It is attached to the dict's `"type"` string, which upstream copies and
never reads. `read_marks` understands all three forms that a mark takes:

- In a running pipeline: an attribute of the `"type"` string.
- In a pickle, and in a state that waits to be loaded: JSON, appended to that string.
- A key of its own: in the earlier states that a mark holds, as checkpoint format 1 has it, and at
  the top of a dataset's state, where upstream ignores unknown keys.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from shimkit._core.patch import Upstream

PREFIX = "shimkit/"

State = dict[str, Any]
# Never changed once made, so upstream's frequent deep copies can share it.
Mark = Mapping[str, Any]
# A running node gives a function, so that its mark is only made when the state is copied.
LiveMark = Callable[[], Mark | None]

_TYPE = "type"
_BEFORE_JSON = " with shimkit marks "
_SOURCES = ("ArrowExamplesIterable", "ExamplesIterable")


class _MarkedType(str):
    """A state's `"type"`, equal to the plain string."""

    marks: Mapping[str, Mark | LiveMark]

    def __deepcopy__(self, memo: object) -> str:
        return _marked_type(str(self), _evaluate(self.marks))

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (_type_with_json(str(self), _evaluate(self.marks)),)


def is_mark_key(key: object) -> bool:
    return isinstance(key, str) and key.startswith(PREFIX)


def read_marks(state: State) -> dict[str, Mark]:
    """Return the marks of one dict as they are now, by key."""
    return _evaluate(attached_marks(state))


def attached_marks(state: State) -> dict[str, Mark | LiveMark]:
    """Return the marks of one dict, with those of running nodes still as functions."""
    marks = {key: state[key] for key in state if is_mark_key(key)}
    name = state.get(_TYPE)
    if isinstance(name, _MarkedType):
        marks.update(name.marks)
    elif isinstance(name, str) and _BEFORE_JSON in name:
        marks.update(json.loads(name.partition(_BEFORE_JSON)[2]))
    return marks


def attach_marks(state: State, marks: Mapping[str, Mark | LiveMark]) -> None:
    """Replace the marks of a running pipeline's dict, in one step that no signal can split."""
    _set_type(state, _marked_type(_plain_type(state), marks))


def attach_marks_as_text(state: State, marks: Mapping[str, Mark]) -> None:
    """Mark a state that is to be loaded. It decides the rows, so fingerprints do see these."""
    _set_type(state, _type_with_json(_plain_type(state), marks))


def has_marks_as_text(state: State) -> bool:
    return _BEFORE_JSON in str(state.get(_TYPE))


def without_marks(state: State) -> State:
    """Return a shallow copy of one dict as upstream would have it."""
    plain = {key: value for key, value in state.items() if not is_mark_key(key)}
    if isinstance(state.get(_TYPE), str):
        _set_type(plain, _plain_type(state))
    return plain


def is_bare_source(state: State) -> bool:
    """Say quickly whether this is just a source's name and two counters, without marks."""
    name = state.get(_TYPE)
    return type(name) is str and name in _SOURCES and len(state) == 3


def to_json(data: object) -> str:
    # The states of some bit generators hold arrays.
    return json.dumps(data, default=lambda array: array.tolist())


def _evaluate(marks: Mapping[str, Mark | LiveMark]) -> dict[str, Mark]:
    evaluated = {}
    for key, mark in marks.items():
        if (now := mark() if callable(mark) else mark) is not None:
            evaluated[key] = now
    return evaluated


def _plain_type(state: State) -> str:
    return str(state.get(_TYPE, "")).partition(_BEFORE_JSON)[0]


def _set_type(state: State, name: str) -> None:
    """A user's own node may have no `"type"`. It has one only for as long as it has marks."""
    if name or isinstance(name, _MarkedType):
        state[_TYPE] = name
    else:
        state.pop(_TYPE, None)


def _marked_type(name: str, marks: Mapping[str, Mark | LiveMark]) -> str:
    if not marks:
        return name
    marked = _MarkedType(name)
    marked.marks = marks
    return marked


def _type_with_json(name: str, marks: Mapping[str, Mark]) -> str:
    return name + _BEFORE_JSON + to_json(marks) if marks else name


def leave_marks_out_of_fingerprints(upstream: Upstream, key: type, default: Any = None) -> Any:
    """Answer for the table of datasets' pickler, so that caches made without us are found."""
    return _save_as_plain_string if key is _MarkedType else upstream(key, default)


def _save_as_plain_string(pickler: Any, name: str) -> None:
    pickler.save(str(name))
