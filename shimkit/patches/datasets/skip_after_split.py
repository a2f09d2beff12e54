from collections.abc import Callable
from typing import Any

from shimkit._streams.mended_pass import Pass, starting_pass, track_passes
from shimkit._streams.pipeline import MODULE, TRACKER, is_a, shallow_copy, since_oldest, steps
from shimkit._streams.side_table import SideTable
from shimkit._streams.steps import SKIP
from shimkit.patching import Patch, Seen, Upstream, warn_once

PATCH = Patch(
    "datasets-skip-after-split",
    topic="rows",
    symptom="After split_dataset_by_node() and then skip(), every rank and worker reads the same "
    "rows.",
    cause="Asked for a share of its shards, the skip step returns itself.",
    cure="Gives it the share of its input. As from 5.1.0 on, it skips n rows of that share.",
    window=since_oldest("5.0.1", fixed="5.1.0"),
    upstream=f"{TRACKER}/pull/8568",
)

# In place of False, on a step that was shared out while the dataset was built, as by shard(). This
# attribute is the only place that survives upstream's rebuilding of the step.
_SHARED_WHEN_BUILT = None
# Whether a pipeline has such a step. Saves each pass a walk over what may be 10,000 shards.
_answers: SideTable[list[bool]] = SideTable(list)


@PATCH.wraps(MODULE, f"{SKIP}.shard_data_sources")
def share_the_input(
    upstream: Upstream, self: Any, num_shards: int, index: int, *args: Any, **kwargs: Any
) -> Any:
    share = upstream(self, num_shards, index, *args, **kwargs)
    if share is not self:
        return share
    this_pass = starting_pass()
    if min(num_shards, self.num_shards) < 2:  # The share is the whole, so the rows are right.
        if this_pass and any(map(_cannot_be_reseeded, steps(self))):
            return shallow_copy(self, ex_iterable=self.ex_iterable.shard_data_sources(1, 0))
        return share
    if this_pass and not this_pass.may_mend(PATCH):
        return share
    return shallow_copy(
        self,
        ex_iterable=self.ex_iterable.shard_data_sources(num_shards, index, *args, **kwargs),
        split_when_sharding=self.split_when_sharding if this_pass else _SHARED_WHEN_BUILT,
    )


def _cannot_be_reseeded(step: Any) -> bool:
    """On 4.5.0, a worker raises AttributeError on this source, unless sharing has replaced it."""
    return hasattr(step, "shift_rngs") and is_a(step, "ShuffledDataSourcesArrowExamplesIterable")


def refuse_faulty_position(make_pipeline: Callable[[], Any], this_pass: Pass) -> Any:
    """A pipeline that was mended as it was built cannot go on as the faulty one."""
    if _was_shared_when_built(this_pass.dataset._ex_iterable):
        if this_pass.resumes_faulty_stream(PATCH):
            warn_once(
                f"This checkpoint was saved from a stream with the fault that {PATCH.id} mends: "
                f"{PATCH.symptom} Its position has no place in the mended stream, so this epoch "
                f"starts over. To go on with the faulty stream, set SHIMKIT_DISABLE={PATCH.id}."
            )
            this_pass.start_over()
        this_pass.may_mend(PATCH)
    return make_pipeline()


def _was_shared_when_built(root: Any) -> bool:
    answer = _answers[root]
    if not answer:
        flags = (getattr(step, "split_when_sharding", True) for step in steps(root))
        answer.append(_SHARED_WHEN_BUILT in flags)
    return answer[0]


def _is_skip_after_split(step: Any) -> bool:
    return not getattr(step, "split_when_sharding", True) and is_a(step, SKIP)


track_passes(PATCH, _is_skip_after_split, refuse_faulty_position)


@PATCH.reproducer
def skip_on_two_ranks() -> Seen:
    from shimkit._rigs.shares import count_rows, on_two_ranks
    from shimkit._rigs.streams import ROWS, source

    return count_rows(on_two_ranks(lambda split: split(source(6)).skip(2)), ROWS - 2 * 2)
