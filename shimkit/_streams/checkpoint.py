"""Moves marks between a running pipeline and a checkpoint. See docs/checkpoints.md.

Upstream rejects an unknown nested key but ignores an unknown top-level one. So a checkpoint holds
upstream's state untouched, and all marks under one key beside it.
"""

import json
from collections.abc import Callable
from typing import Any

from shimkit._core.patch import Patch, Upstream
from shimkit._streams.cursor import PREFIX, Mark, is_mark_key
from shimkit._streams.pipeline import MODULE, State, nodes

KEY = "shimkit"
FORMAT = 1

_PLANNER = "torch.distributed.checkpoint.default_planner"
_Found = list[dict[str, Any]]
_markers: dict[Patch, Callable[[Any], bool]] = {}


def keep_marks(patch: Patch, may_mark: Callable[[Any], bool]) -> None:
    """Have checkpoints keep the marks that `patch` sets in pipelines with such a node.

    Several patches declare the same wrappers, which run once for all of them.
    """
    _markers[patch] = may_mark
    patch.wraps(MODULE, "IterableDataset.state_dict")(_save)
    patch.wraps(MODULE, "IterableDataset.load_state_dict")(_load)
    patch.wraps(MODULE, "_BaseExamplesIterable.load_state_dict")(_load_node)
    patch.wraps(_PLANNER, "DefaultLoadPlanner.set_up_planner")(_let_our_key_be_absent)


def _save(upstream: Upstream, self: Any) -> State:
    state: State = upstream(self)
    if KEY in state:
        return state
    found: _Found = []
    plain: State = _without_marks(state, [], found)
    tests = [may_mark for patch, may_mark in _markers.items() if patch.is_applied]
    if not (found or any(test(node) for node in nodes(self._ex_iterable) for test in tests)):
        return plain
    # One string, present from the start: torch.distributed.checkpoint loads only the keys that a
    # fresh state has.
    marks = json.dumps(found, default=lambda array: array.tolist())
    return plain | {KEY: {"format": FORMAT, "marks": marks}}


def _load(upstream: Upstream, self: Any, state_dict: State) -> Any:
    if not state_dict or KEY not in state_dict:
        return upstream(self, state_dict)
    version = state_dict[KEY].get("format") if isinstance(state_dict[KEY], dict) else None
    if version != FORMAT:
        raise ValueError(
            f"this checkpoint has shimkit format {version!r}, and this shimkit reads format "
            f"{FORMAT}. Upgrade shimkit, or drop the state's {KEY!r} key to resume inexactly."
        )
    state = _without_marks({key: state_dict[key] for key in state_dict if key != KEY}, [], [])
    try:
        found = json.loads(state_dict[KEY]["marks"], object_hook=_revive)
        _put_back(state, [entry for entry in found if _is_kept(entry["key"])])
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"the {KEY!r} entry of this checkpoint is damaged, or belongs to another state "
            f"({error!r}). Drop that key to resume inexactly."
        ) from error
    return upstream(self, state)


def _load_node(upstream: Upstream, self: Any, state_dict: State) -> Any:
    found: _Found = []
    upstream(self, _without_marks(state_dict, [], found))
    _drop_marks(self._state_dict)
    _put_back(self._state_dict, found)
    return self._state_dict


def _let_our_key_be_absent(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    """torch.distributed.checkpoint wants every key of a fresh state, which an older one lacks."""
    result = upstream(self, *args, **kwargs)
    for name, path in getattr(self, "mappings", {}).items():
        is_ours = path[-2:] in ((KEY, "format"), (KEY, "marks"))
        if is_ours and self.metadata and name not in self.metadata.state_dict_metadata:
            from torch.distributed.checkpoint._traverse import set_element

            self.state_dict.pop(name, None)
            # The stream may be in mid-pass, and its marks do not go with the position loaded.
            set_element(self.original_state_dict, (*path[:-1], "marks"), "[]")
    return result


def _is_kept(key: str) -> bool:
    """Say whether the mark's patch is on. Otherwise the mark would go stale as the stream moves."""
    return any(key.startswith(f"{PREFIX}{patch.id}/") and patch.is_applied for patch in _markers)


def _revive(entry: State) -> State:
    """Restore the marks inside the earlier states that a mark holds."""
    kept = {key: value for key, value in entry.items() if not is_mark_key(key) or _is_kept(key)}
    return {key: Mark(v) if v and is_mark_key(key) else v for key, v in kept.items()}


def _without_marks(state: Any, path: list[str | int], found: _Found) -> Any:
    if isinstance(state, list):
        return [_without_marks(item, [*path, index], found) for index, item in enumerate(state)]
    if not isinstance(state, dict):
        return state
    plain = {}
    for key, value in state.items():
        if not is_mark_key(key):
            is_nested = isinstance(value, dict | list)
            plain[key] = _without_marks(value, [*path, key], found) if is_nested else value
        elif value is not None:
            found.append({"path": path, "key": key, "mark": value})
    return plain


def _put_back(state: State, found: _Found) -> None:
    for entry in found:
        holder = state
        for step in entry["path"]:
            holder = holder[step]
        holder[entry["key"]] = Mark(entry["mark"])


def _drop_marks(state: Any) -> None:
    if isinstance(state, dict):
        for key in list(filter(is_mark_key, state)):
            del state[key]
        state = list(state.values())
    if isinstance(state, list):
        for item in state:
            _drop_marks(item)
