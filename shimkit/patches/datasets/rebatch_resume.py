import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from shimkit._streams.pipeline import MODULE, flatten, shallow_copy, since_oldest
from shimkit.patching import Patch, Seen, Upstream

_CHUNKS, _CROPPED = "num_chunks_since_previous_state", "cropped_chunk_length"


def counts_twice(module: Any) -> bool:
    """Resume inside a chunk and read the counter: on fixed code, the cure would itself miscount."""
    import pyarrow

    def tables() -> Iterator[Any]:
        return enumerate([pyarrow.table({"row": [0, 0, 0]})] * 3)

    node = module.RebatchedArrowExamplesIterable(module.ArrowExamplesIterable(tables, {}), 4)
    node._init_state_dict().update({_CHUNKS: 2, _CROPPED: 1})
    next(node._iter_arrow())
    return bool(node._state_dict[_CHUNKS] > 3)


PATCH = Patch(
    "datasets-rebatch-resume",
    topic="resume",
    symptom="Batches read from Arrow data go missing after the second resume, or come again after "
    "a resume at the end.",
    cause="A resume inside a chunk counts that chunk twice; and with drop_last_batch, the state at "
    "the end points into the last batch.",
    cure="Corrects the count after the first batch, and the position after the last.",
    window=since_oldest("5.0.1", fixed="5.1.0"),
    probe=counts_twice,
)


@PATCH.wraps(MODULE, "RebatchedArrowExamplesIterable._iter_arrow")
def count_chunks_once(upstream: Upstream, self: Any) -> Any:
    return flatten(_batches(upstream, self))


def _batches(upstream: Upstream, node: Any) -> Iterator[Iterable[Any]]:
    state = node._state_dict
    if state and state[_CROPPED] and state[_CHUNKS]:
        # On a dict of its own until the count is right, as a signal handler may save meanwhile.
        node = shallow_copy(node, _state_dict=dict(state))
        batches = upstream(node)
        first = list(itertools.islice(batches, 1))
        count = max(node._state_dict[_CHUNKS] - 1, 0)  # Zero after a last, short batch.
        state.update(node._state_dict | {_CHUNKS: count})
        node._state_dict = state
        yield first
        yield batches
    else:
        yield upstream(node)
    if state and node.drop_last_batch:
        state.update({"previous_state": node.ex_iterable.state_dict(), _CHUNKS: 0, _CROPPED: 0})


@PATCH.reproducer
def resume_inside_a_chunk() -> Seen:
    from shimkit._rigs.reproducing import crash_or
    from shimkit._rigs.streams import LastStep, resume, source

    def attempt() -> Seen:
        return resume(lambda: LastStep(source(4).with_format("arrow"), batch_size=4), cuts=[2, 1])

    return crash_or(attempt, SystemError, "returned NULL without setting an exception")
