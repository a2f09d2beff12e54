import sys
from collections.abc import Callable
from typing import Any

from shimkit._streams.mended_pass import Pass, starting_pass, track_passes
from shimkit._streams.pipeline import MODULE, copy_nodes, inputs, shallow_copy, steps
from shimkit._streams.steps import COLUMN_CONCATENATION, is_skip_or_take, keeps_shard_order
from shimkit.patching import Patch, Seen, Upstream, Window, warn_once

PATCH = Patch(
    "datasets-later-epochs",
    topic="rows",
    symptom="With skip() or take(), an epoch's shuffle depends on the epochs read before it. On "
    "5.0.0 and 5.0.1, every epoch but the first raises DataSourcesShufflingDisallowed.",
    cause="These steps refuse to have their shards reordered for a new epoch. They either return "
    "themselves, and are then reseeded in place, or raise an error that nothing catches.",
    cure="Keeps the order of the shards, and reseeds a copy.",
    window=Window("4.6.0", "5.0.1", fixed="5.1.0"),
    upstream="https://github.com/huggingface/accelerate/issues/4080",
)


@PATCH.wraps(MODULE, "shift_ex_examples_rngs")
def reseed_a_copy(upstream: Upstream, ex_iterable: Any, value: int) -> Any:
    changed = {id(step) for step in steps(ex_iterable) if any(map(_is_reseeded, inputs(step)))}
    this_pass = starting_pass()
    if not this_pass or changed.isdisjoint(map(id, steps(this_pass.dataset._ex_iterable))):
        return upstream(ex_iterable, value)
    if this_pass.resumes_faulty_stream(PATCH) and this_pass.dataset.epoch > 1:
        warn_once(
            f"This checkpoint was saved without {PATCH.id}. If the process that saved it had also "
            "read an earlier epoch than this one, other than epoch 0, its shuffle had another "
            "order, which cannot be rebuilt: the rest of this epoch then repeats some rows and "
            "misses others. Later checkpoints will be sound."
        )
    this_pass.note_mended(PATCH)
    return upstream(copy_nodes(ex_iterable), value)


def keep_shard_order(make_pipeline: Callable[[], Any], this_pass: Pass) -> Any:
    dataset, root = this_pass.dataset, this_pass.dataset._ex_iterable
    raises = hasattr(sys.modules[MODULE], "DataSourcesShufflingDisallowed")
    if not (raises and dataset.epoch and keeps_shard_order(root)):
        return make_pipeline()
    try:
        dataset._ex_iterable = shallow_copy(root, shuffle_data_sources=lambda _: copy_nodes(root))
        return make_pipeline()
    finally:
        dataset._ex_iterable = root


def _is_reseeded(step: Any) -> bool:
    return hasattr(step, "shift_rngs")


def _may_be_reseeded_in_place(step: Any) -> bool:
    is_kept = is_skip_or_take(step) or type(step).__name__ == COLUMN_CONCATENATION
    return is_kept and any(map(_is_reseeded, steps(step)))


track_passes(PATCH, _may_be_reseeded_in_place, keep_shard_order)


@PATCH.reproducer
def read_epoch_two_with_and_without_epoch_one() -> Seen:
    import datasets.iterable_dataset as module

    from shimkit._rigs.reproducing import crash_or
    from shimkit._rigs.streams import numbers, source

    def last_of(*epochs: int) -> list[int]:
        stream = source().shuffle(seed=3, buffer_size=8).take(18)
        for epoch in epochs:
            stream.set_epoch(epoch)
            rows = numbers(stream)
        return rows

    def compare() -> Seen:
        alone, after_one = last_of(2), last_of(1, 2)
        text = f"epoch 2 starts with {alone[:4]}, and after epoch 1 with {after_one[:4]}"
        return Seen(alone != after_one, text)

    return crash_or(compare, getattr(module, "DataSourcesShufflingDisallowed", ()), "")
