from collections.abc import Iterable, Iterator
from typing import Any

from shimkit._streams.checkpoint import keep_marks
from shimkit._streams.deferred_maps import allow_deferring
from shimkit._streams.marks import PREFIX, read_marks
from shimkit._streams.pipeline import MODULE, TRACKER, State, flatten, is_a, since_oldest
from shimkit._streams.shuffle_replay import ShuffleCursor, ShuffleMark
from shimkit._streams.steps import SHUFFLE
from shimkit.patching import Patch, Seen, Upstream


def saves_nothing_of_its_own(module: Any) -> bool:
    import numpy as np

    rows = module.ExamplesIterable(iter, {})
    shuffle = getattr(module, SHUFFLE)(rows, buffer_size=1, generator=np.random.default_rng(0))
    return bool(shuffle._init_state_dict() == rows._init_state_dict())


PATCH = Patch(
    "datasets-exact-shuffle",
    topic="resume",
    symptom="Each resume of a shuffled stream loses the rows in the buffer, and changes the order.",
    cause="The state holds the position of the shuffle's input, and nothing of the buffer.",
    cure="Rebuilds the buffer by replaying the input from its oldest row on, and checks that the "
    "replay ends at the saved position. A row-by-row map is run only on the rows that stay.",
    window=since_oldest(),
    upstream=f"{TRACKER}/pull/8408",
    probe=saves_nothing_of_its_own,
)

keep_marks(PATCH, lambda node: is_a(node, SHUFFLE), ShuffleMark)
allow_deferring(PATCH)


@PATCH.wraps(MODULE, f"{SHUFFLE}.__iter__")
def shuffle_rows(upstream: Upstream, self: Any) -> Any:
    return flatten(_row_chunks(upstream, self, arrow=False))


@PATCH.wraps(MODULE, f"{SHUFFLE}._iter_arrow", optional=True)
def shuffle_tables(upstream: Upstream, self: Any) -> Any:
    return flatten(_row_chunks(upstream, self, arrow=True))


def _row_chunks(upstream: Upstream, shuffle: Any, *, arrow: bool) -> Iterator[Iterable[Any]]:
    if shuffle._state_dict and hasattr(shuffle.generator, "bit_generator"):
        yield from ShuffleCursor(PATCH.id, shuffle, upstream, arrow=arrow).row_chunks()
    else:
        yield upstream(shuffle)


@PATCH.wraps(MODULE, f"{SHUFFLE}.load_state_dict")
def load_without_false_alarm(upstream: Upstream, self: Any, state_dict: State) -> Any:
    if any(key.startswith(PREFIX + PATCH.id) for key in read_marks(state_dict)):
        self._original_state_dict = state_dict  # Or upstream logs that the buffer is lost.
    return upstream(self, state_dict)


@PATCH.reproducer
def resume_a_shuffle() -> Seen:
    from shimkit._rigs.streams import resume, source

    return resume(lambda: source().shuffle(seed=0, buffer_size=8), cuts=[10])
