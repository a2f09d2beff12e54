from typing import Any

from shimkit._streams.loader_passes import streams_in
from shimkit._streams.loader_state import (
    FINISHED,
    LOADER_MODULE,
    batches_in,
    is_loader_state,
    notify,
)
from shimkit._streams.pipeline import State, is_a, nodes, since_oldest
from shimkit.patches.datasets import exact_shuffle
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-lossy-shuffle",
    topic="resume",
    symptom="Nothing says how many rows a StatefulDataLoader loses by resuming a shuffled stream.",
    cause="The rows in the shuffle's buffer count as read, and are not in the state.",
    cure="Says once how many, and names exact-resume, which keeps them.",
    window=since_oldest(),
    warns_only=True,
    needs=("torch", "torchdata"),
)


@PATCH.wraps(LOADER_MODULE, "StatefulDataLoader.load_state_dict")
def say_what_is_lost(upstream: Upstream, self: Any, state_dict: State) -> Any:
    is_mid_pass = (
        is_loader_state(state_dict) and batches_in(state_dict) and not state_dict[FINISHED]
    )
    if is_mid_pass and not exact_shuffle.PATCH.is_applied and (rows := _buffered_rows(self)):
        notify(
            f"This resume loses up to {rows} rows that were in a shuffle buffer, and changes the "
            "order of the rest of the epoch. With SHIMKIT_ENABLE=exact-resume, set both when "
            "saving and when resuming, it loses none.",
            key=PATCH.id,
        )
    return upstream(self, state_dict)


def _buffered_rows(loader: Any) -> int:
    steps = [node for stream in streams_in(loader.dataset) for node in nodes(stream._ex_iterable)]
    sizes = [node.buffer_size for node in steps if is_a(node, "BufferShuffledExamplesIterable")]
    return int(sum(sizes) * max(loader.num_workers, 1))


@PATCH.reproducer
def resume_a_shuffle() -> Seen:
    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.streams import loader, resume, shimkit_warnings, source

    with shimkit_warnings() as warned:
        seen = resume(lambda: loader(source().shuffle(seed=0, buffer_size=8), 0), cuts=[10])
    if not seen.fault:
        return seen
    text = f"{seen.text}, {'with a warning' if warned else 'in silence'}"
    return judge(len(warned), healthy=1, faulty=not warned, text=text)
