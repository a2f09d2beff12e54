"""A position in a prepared loader holds only for the ranks, workers and batch size that saved it.

With this patch on, `load_state` hands a checkpoint of another layout to `_loaders/resharing.py`,
which shares the rest of its epoch out anew. A plain loader waits for `skip_first_batches`: without
that call, the job was not going to continue its data.
"""

from collections.abc import Iterator
from typing import Any

from shimkit._loaders.prepared import (
    MODULE,
    base_of,
    batches_in_a_peek,
    batches_per_step,
    place_of,
)
from shimkit._loaders.protocols import is_plain
from shimkit._loaders.resharing import PendingRest, reshare
from shimkit._loaders.splits import note_shard
from shimkit._loaders.tracker import length_of_the_rest, rest_lengths, track
from shimkit._streams.readers import streams_in
from shimkit.patches.accelerate._adapter import CHECKPOINTING, loaded_layouts
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "accelerate-resume-layout",
    topic="resume",
    symptom="A job that is resumed with other ranks, workers or batch size repeats some rows of "
    "the epoch and never reads others, or crashes.",
    cause="A count of batches, or a loader's state, means other rows on another layout.",
    cure="Shares the untrained rows of that epoch out among the new ranks, or refuses.",
    window=Window("1.0.0", fault_is_older=True),
    requires=("accelerate-resume-order",),
    needs=("torch",),
)

PATCH.wraps("torch.utils.data.dataloader", "DataLoader.__len__")(length_of_the_rest)


@PATCH.wraps(MODULE, "prepare_data_loader", inside=("accelerate-split-twice",))
def keep_the_whole_stream(upstream: Upstream, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    """Other ranks' shards cannot be made from this rank's."""
    prepared = upstream(dataloader, *args, **kwargs)
    whole, shard = dataloader.dataset, getattr(prepared, "dataset", None)
    if shard is not whole and streams_in(shard) == [shard]:
        note_shard(shard, whole)
    return prepared


@PATCH.wraps(MODULE, "skip_first_batches", outside=("accelerate-resume-order",))
def skip_the_trained_rows(upstream: Upstream, dataloader: Any, num_batches: int = 0) -> Any:
    """The job's count is in batches of one layout or the other, so the checkpoint's counts."""
    base = base_of(dataloader)
    if not (num_batches > 0 and is_plain(base) and (saved := track(base).loaded)):
        return upstream(dataloader, num_batches)
    place, pending = place_of(dataloader), track(base).source
    if not isinstance(pending, PendingRest):
        reads_here = not (place.layout.split == "dispatch" and place.process)
        if PATCH.id in saved.extras and reads_here and not saved.has_ended:
            num_batches = saved.rows // place.layout.batch_size // batches_per_step(dataloader)
        return upstream(dataloader, num_batches)
    source = reshare(base, place, pending.entry, PATCH.id)
    track(base).resume(source, peek=batches_in_a_peek(dataloader))
    rest = upstream(dataloader, 0 if source else num_batches)
    if source and source.length is not None:
        rest_lengths[base_of(rest)].append(source.length)
    return rest


@PATCH.wraps(
    CHECKPOINTING,
    "load_accelerator_state",
    outside=("accelerate-resume-order", "accelerate-resume-ranks"),
)
def begin_a_whole_step(
    upstream: Upstream,
    input_dir: Any,
    models: Any,
    optimizers: Any,
    schedulers: Any,
    dataloaders: list[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`accumulate` counts batches, and the saved count need not fit another accumulation."""
    loaded = upstream(input_dir, models, optimizers, schedulers, dataloaders, *args, **kwargs)
    for loader in dataloaders:
        while layouts := loaded_layouts[loader]:
            then, now = layouts.pop().accumulation, loader.gradient_state.num_steps
            if then != now and loaded.get("step") and not loaded["step"] % then:
                loaded["step"] = 0
    return loaded


class _NothingLeftError(Exception):
    pass


@PATCH.wraps(MODULE, "DataLoaderDispatcher.__iter__", inside=("accelerate-empty-shard",))
def let_the_rest_be_empty(upstream: Upstream, self: Any) -> Iterator[Any]:
    """The save may have come after the epoch's last batch. Upstream would crash on that."""
    loaded = track(base_of(self)).loaded
    return _batches(upstream, self) if loaded and loaded.origin else upstream(self)


def _batches(upstream: Upstream, loader: Any) -> Iterator[Any]:
    def fetch_first(fetch: Upstream, *args: Any, **kwargs: Any) -> Any:
        _, (structure, *_) = fetched = fetch(*args, **kwargs)
        if structure is None:
            raise _NothingLeftError
        return fetched

    try:
        with temporarily(loader, "_fetch_batches", fetch_first, once=True):
            yield from upstream(loader)
    except _NothingLeftError:
        loader.iteration += 1
        loader.end()


@PATCH.reproducer
def resume_with_a_larger_batch() -> Seen:
    from shimkit._rigs.accelerate_job import epoch_around_a_skip

    rows = epoch_around_a_skip(shuffle=False, then_batch_size=2)
    return Seen(rows != list(range(40)), f"the epoch holds {len(set(rows))} of 40 rows")
