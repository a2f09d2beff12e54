"""Any saved object that holds the states of loaders or streams, such as Fabric's checkpoint."""

from typing import Any

from shimkit._inspect import loaders
from shimkit._inspect.checkpoint import Checkpoint, RankPosition, Verdict
from shimkit._inspect.streams import is_stream_state, judge_bare_stream
from shimkit._loaders.torchdata_state import is_loader_state

_STEP_KEYS = ("global_step", "step", "iter_num", "iteration")


def states_in(content: Any) -> dict[str, Any]:
    return dict(loaders.parts_of(content, lambda x: is_loader_state(x) or is_stream_state(x)))


def read(checkpoint: Checkpoint, content: Any, ranks: int | None = None) -> None:
    """`ranks` is the number of processes that saved it together, if that is known."""
    if isinstance(content, dict):
        steps = (content.get(key) for key in _STEP_KEYS)
        checkpoint.step = next((each for each in steps if isinstance(each, int)), None)
    states = states_in(content)
    of_loaders = {name: each for name, each in states.items() if is_loader_state(each)}
    for name, state in of_loaders.items():
        if entry := loaders.entry_of(checkpoint, state):
            loaders.judge_entry(checkpoint, entry, name)
            continue
        loaders.judge_own_states(checkpoint, {None: state}, name)
        loaders.judge_order(checkpoint, state)
        # A state that is saved by itself, or beside others, is taken for that of its own rank.
        if ranks or (name and len(of_loaders) == 1 and _has_more(content, name)):
            loaders.judge_one_rank_for_all(checkpoint, state, ranks)
    if not of_loaders:
        judge_bare_streams(checkpoint, states)
    if not states:
        checkpoint.find(
            "position",
            Verdict.UNPROVEN,
            "it holds no position in the data that shimkit can read. The epoch starts over, "
            "unless the job keeps its place itself.",
            "Save the state of torchdata's StatefulDataLoader with it.",
        )


def _has_more(content: Any, name: str) -> bool:
    """Say whether tensors or other objects lie beside the loader, as in a whole job's state."""
    items = content.items() if isinstance(content, dict) else ()
    return any(isinstance(value, dict) for key, value in items if key != name.partition(".")[0])


def judge_bare_streams(checkpoint: Checkpoint, states: dict[str, Any]) -> None:
    for name, state in states.items():
        position = RankPosition(name, None, state["epoch"], None, None, False, "loads its state")
        checkpoint.positions.append(position)
        judge_bare_stream(checkpoint, state, f"the stream in {name}" if name else "the stream")
