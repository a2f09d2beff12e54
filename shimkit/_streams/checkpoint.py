"""Moves marks between a running pipeline and a checkpoint. See docs/checkpoints.md.

Upstream rejects an unknown nested key but ignores an unknown top-level one. So a checkpoint holds
upstream's state untouched, and a list of all marks under one key beside it.
"""

import json
import logging
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypedDict, get_args, get_origin, get_type_hints, is_typeddict

from shimkit._core.patch import Patch, Upstream
from shimkit._streams import marks
from shimkit._streams.marks import Mark, State
from shimkit._streams.pipeline import MODULE, steps
from shimkit._streams.side_table import SideTable

KEY = "shimkit"
FORMAT = 1
# These patches keep states and hand them out again, which they do in the running pipeline's form.
KEEP_STATES = ("datasets-pending-state", "datasets-resume-epoch")

_PICKLING = "datasets.utils._dill"
_PLANNER = "torch.distributed.checkpoint.default_planner"
_logger = logging.getLogger("shimkit")

_Path = list[str | int]


class _RequiredFields(TypedDict):
    path: _Path
    key: str
    mark: Mark


class _Entry(_RequiredFields, total=False):
    """One mark in a checkpoint. shimkit 0.1.0 wrote no `position`."""

    position: int


class _Marker(NamedTuple):
    may_mark: Callable[[Any], bool]
    record: type


_markers: dict[Patch, _Marker] = {}
_markable: SideTable[dict[object, bool]] = SideTable(dict)


def keep_marks(patch: Patch, may_mark: Callable[[Any], bool], record: type = dict) -> None:
    """Have checkpoints keep the marks that `patch` sets in pipelines with a node that `may_mark`.

    A loaded mark must have the fields of `record`, a `TypedDict`. Several patches declare the same
    wrappers, which run once for all of them.
    """
    _markers[patch] = _Marker(may_mark, record)
    patch.wraps(MODULE, "IterableDataset.state_dict", outside=KEEP_STATES)(_save)
    patch.wraps(MODULE, "IterableDataset.load_state_dict", outside=KEEP_STATES)(_load)
    patch.wraps(MODULE, "_BaseExamplesIterable.load_state_dict")(_load_node)
    patch.wraps(_PICKLING, "Pickler.dispatch.get")(marks.leave_marks_out_of_fingerprints)
    patch.wraps(_PLANNER, "DefaultLoadPlanner.set_up_planner")(_let_our_key_be_absent)


def _save(upstream: Upstream, self: Any) -> State:
    state: State = upstream(self)
    if KEY in state:  # Loaded while no patch that marks was on, and not read since.
        return state
    plain, entries = take_marks_out(state)
    if not (entries or _may_get_marks(self)):
        return plain
    for entry in entries:
        if entry["path"]:  # A mark at the top is about the whole pass, and not about a position.
            entry["position"] = _checksum(_follow(plain, entry["path"]))
    # One string, present from the start: torch.distributed.checkpoint loads only the keys that a
    # fresh state has.
    return plain | {KEY: {"format": FORMAT, "marks": marks.to_json(entries)}}


def _may_get_marks(dataset: Any) -> bool:
    """Remembered, as it asks each patch about each shard, and a worker saves after every batch."""
    tests = tuple(marker.may_mark for patch, marker in _markers.items() if patch.is_applied)
    root, known = dataset._ex_iterable, _markable[dataset._ex_iterable]
    if tests not in known:
        known[tests] = any(test(node) for node in steps(root) for test in tests)
    return known[tests]


def _load(upstream: Upstream, self: Any, state_dict: State) -> Any:
    if not state_dict:
        return upstream(self, state_dict)
    state, inline = take_marks_out({key: state_dict[key] for key in state_dict if key != KEY})
    if KEY not in state_dict:
        # Saved in mid-pass just after the patches were disabled. But marks as text may have been
        # carried through a run without shimkit, and be stale.
        fresh = [e for e in inline if not marks.has_marks_as_text(_follow(state_dict, e["path"]))]
        return upstream(self, _with_marks(state, fresh))
    version = state_dict[KEY].get("format") if isinstance(state_dict[KEY], dict) else None
    if version != FORMAT:
        raise ValueError(
            f"{_reader_of(self)}: this checkpoint has shimkit format {version!r}, and this shimkit "
            f"reads format {FORMAT}. Upgrade shimkit, or drop the state's {KEY!r} key to resume "
            "inexactly."
        )
    try:
        entries = json.loads(state_dict[KEY]["marks"], object_hook=_read_inner_marks)
        _with_marks(state, entries)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{_reader_of(self)}: the {KEY!r} entry of this checkpoint is damaged, or belongs to "
            f"another state ({error!r}). Drop that key to resume inexactly."
        ) from error
    return upstream(self, state)


def _reader_of(dataset: Any) -> str:
    """Return a patch to name in an error: if possible, one that marks this pipeline."""
    applied, nodes = [each for each in _markers if each.is_applied], [*steps(dataset._ex_iterable)]
    return max(applied, key=lambda patch: any(map(_markers[patch].may_mark, nodes))).id


def saved_marks(state: State) -> dict[str, Mark]:
    """Return the marks about a whole pass from a checkpoint. Loading it reports any damage."""
    try:
        return {e["key"]: e["mark"] for e in json.loads(state[KEY]["marks"]) if not e["path"]}
    except (LookupError, TypeError, ValueError):
        return {}


def _with_marks(state: State, entries: list[_Entry]) -> State:
    for entry in [entry for entry in entries if _applies(entry, state)]:
        holder, new = _follow(state, entry["path"]), {entry["key"]: entry["mark"]}
        if entry["path"]:
            marks.attach_marks_as_text(holder, marks.read_marks(holder) | new)
        else:
            holder.update(new)
    return state


def _load_node(upstream: Upstream, self: Any, state_dict: State) -> Any:
    """Upstream rejects a key that the node's own state lacks, so marks go around it."""
    plain, entries = take_marks_out(state_dict)
    upstream(self, plain)
    _drop_stale_marks(self._state_dict)
    for entry in entries:
        if _marker_of(entry["key"]):
            holder = _follow(self._state_dict, entry["path"])
            marks.attach_marks(holder, marks.read_marks(holder) | {entry["key"]: entry["mark"]})
    return self._state_dict


def _drop_stale_marks(state: Any) -> None:
    """Loading overwrites each "type", and the marks on it, except where a node has none."""
    if isinstance(state, dict) and not marks.is_bare_source(state):
        if marks.attached_marks(state):
            marks.attach_marks(state, {})
        state = list(state.values())
    if isinstance(state, list):
        for item in state:
            _drop_stale_marks(item)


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


def _marker_of(key: str) -> _Marker | None:
    """Return None if the mark's patch is off: the mark would go stale as the stream moves."""
    for patch, marker in _markers.items():
        if patch.is_applied and key.startswith(f"{marks.PREFIX}{patch.id}/"):
            return marker
    return None


def _applies(entry: _Entry, state: State) -> bool:
    if not _is_usable(entry["key"], entry["mark"]):
        return False
    if "position" in entry and entry["position"] != _checksum(_follow(state, entry["path"])):
        report_edited_position(entry["key"].split("/")[1])
        return False
    return True


def report_edited_position(patch_id: str) -> None:
    _logger.info("%s: the position in this checkpoint was edited: going on from it", patch_id)


def _read_inner_marks(fields: State) -> State:
    """Check the marks inside the earlier states that a mark holds."""
    return {k: v for k, v in fields.items() if not marks.is_mark_key(k) or (v and _is_usable(k, v))}


def _is_usable(key: str, mark: Mark) -> bool:
    marker = _marker_of(key)
    if marker:
        _check_fields(mark, marker.record, key)
    return marker is not None


def _check_fields(value: Any, expected: Any, name: str) -> None:
    kind = dict if is_typeddict(expected) else get_origin(expected) or expected
    if not isinstance(value, kind):
        raise TypeError(f"{name} is {value!r}, where {kind.__name__} was expected")
    if kind is list:
        for item in value:
            _check_fields(item, get_args(expected)[0], name)
    elif is_typeddict(expected):
        for field, field_type in get_type_hints(expected).items():
            if field in value:
                _check_fields(value[field], field_type, f"{name}.{field}")
            elif field in expected.__required_keys__:
                raise ValueError(f"{name} lacks the field {field!r}")


def take_marks_out(state: State) -> tuple[State, list[_Entry]]:
    """Return a copy of `state` as upstream would have it, and the marks that were in it."""
    entries: list[_Entry] = []

    def copy_plain(part: Any, path: _Path) -> Any:
        if isinstance(part, list):
            return [copy_plain(item, [*path, index]) for index, item in enumerate(part)]
        if not isinstance(part, dict):
            return part
        if marks.is_bare_source(part):
            return part.copy()
        found = marks.read_marks(part)
        entries.extend({"path": path, "key": key, "mark": found[key]} for key in found)
        return {
            key: copy_plain(value, [*path, key]) if isinstance(value, dict | list) else value
            for key, value in marks.without_marks(part).items()
        }

    return copy_plain(state, []), entries


def _follow(state: Any, path: _Path) -> Any:
    for step in path:
        state = state[step]
    return state


def _checksum(state: State) -> int:
    """Sum up a position, so that an edit shows and a trip through any file format does not."""
    return zlib.crc32(" ".join(sorted(_counters(state, ""))).encode())


def _counters(state: Any, path: str) -> Iterator[str]:
    for key, value in state.items() if isinstance(state, dict) else enumerate(state):
        if type(value) is str or (type(value) is int and not value):
            continue  # Most values, and the tests below take longer.
        if isinstance(value, dict | list | tuple):
            if key != "bit_generator_state":
                yield from _counters(value, f"{path}/{key}")
        elif hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0 and value:
            yield f"{path}/{key}={int(value)}"
