"""A prepared loader that runs out early ends in silence, or crashes on a batch of `None`.

The shared code in `_shards` is told of each pass and each backward pass. When a rank's pass has
ended, it checks that rank's next collective against what the peers are waiting in.
"""

import inspect
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from shimkit._shards.collectives import rank_and_world_size, track_joins
from shimkit._shards.loader_watch import NO_BATCH, LoaderWatch, reporter_for, run_backward
from shimkit._shards.loop_monitor import open_loop_monitor
from shimkit._shards.message import Reporter
from shimkit._shards.monitor import innermost
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "accelerate-empty-shard",
    topic="shards",
    symptom="A rank whose prepared loader is empty or shorter moves on while its peers hang. "
    "With dispatch_batches, an empty rank 0 gives an unrelated TypeError.",
    cause="DataLoaderShard ends like any finished epoch, and DataLoaderDispatcher broadcasts a "
    "batch of None.",
    cure="Raises EmptyShardError if that rank enters a collective while a peer waits for it in a "
    "step, or in place of the dispatcher's crash. Warns where the job may be valid.",
    window=Window("1.0.0", fault_is_older=True),
    upstream="https://github.com/huggingface/transformers/issues/32090",
    needs=("torch",),
)

_MODULE = "accelerate.data_loader"
# Kept beside the loaders, so that they pickle and copy as they do without the patch.
_watches: WeakKeyDictionary[Any, LoaderWatch] = WeakKeyDictionary()
_dispatched_any: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def _reporter() -> Reporter:
    return reporter_for(
        PATCH.id, "accelerate", "set dispatch_batches=True, so that rank 0 reads for all"
    )


def _watch_of(loader: Any) -> LoaderWatch:
    if loader not in _watches:
        _watches[loader] = LoaderWatch(_reporter())
    return _watches[loader]


@PATCH.wraps(_MODULE, "DataLoaderShard.__iter__")
def _iterate_shard(upstream: Upstream, self: Any) -> Iterator[Any]:
    batches = _without_placeholder(self, upstream(self))
    yield from _watch_of(self).over(batches, self.iteration, resumed=_is_resuming(self))


def _is_resuming(loader: Any) -> bool:
    skippers = (loader, loader.batch_sampler, loader.sampler)
    has_loaded_state = getattr(loader, "next_iter_state", None) is not None
    return has_loaded_state or any(getattr(each, "skip_batches", 0) for each in skippers)


def _without_placeholder(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Before 1.9, an empty loader yields `None` and then crashes. End as later releases do."""
    first = next(batches, NO_BATCH)
    if first is None and inspect.isgenerator(batches):
        # A collate function may return None too, but then upstream has a batch in hand.
        names = inspect.getgeneratorlocals(batches)
        if "dataloader_iter" in names and names.keys().isdisjoint({"current_batch", "batch_index"}):
            loader.end()
            return
    if first is not NO_BATCH:
        yield first
        del first
        yield from batches


@PATCH.wraps(_MODULE, "skip_first_batches")
def _skip_first_batches(upstream: Upstream, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    rest = upstream(dataloader, *args, **kwargs)
    if hasattr(dataloader, "gradient_state"):  # It is a prepared loader.
        _watches[rest] = _watch_of(dataloader)  # What trains on the rest trains on the whole.
    return rest


PATCH.wraps("accelerate.accelerator", "Accelerator.backward")(run_backward)
track_joins(PATCH)


@PATCH.wraps("accelerate.accelerator", "Accelerator.prepare")  # DeepSpeed bypasses the other.
@PATCH.wraps("accelerate.accelerator", "Accelerator.prepare_model")
def _prepare(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Ahead of the model's first collective, so that every rank has a note by then."""
    import torch

    if any(isinstance(each, torch.nn.Module) for each in (*args, *kwargs.values())):
        open_loop_monitor(_reporter())
    return upstream(self, *args, **kwargs)


@PATCH.wraps(_MODULE, "DataLoaderDispatcher._fetch_batches")
def _fetch_batches(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    fetched = upstream(self, *args, **kwargs)
    if self not in _dispatched_any:
        _, (structure, *_) = fetched
        _dispatched_any[self] = structure is not None
    return fetched


@PATCH.wraps(_MODULE, "DataLoaderDispatcher.__iter__")
def _iterate_dispatcher(upstream: Upstream, self: Any) -> Iterator[Any]:
    """Only replace the crash, which every rank has, whatever the loader is for."""
    _dispatched_any.pop(self, None)
    try:
        yield from _watch_of(self).over(upstream(self), self.iteration, resumed=True)
    except (TypeError, ValueError):
        if _dispatched_any.get(self, True):
            raise
        trainer = innermost()
        reporter = Reporter(
            PATCH.id,
            f"accelerate (under {trainer.reporter.trainer})" if trainer else "accelerate",
            rank_and_world_size(),
            causes=(
                "a filter or a split by rank leaves rank 0 no rows",
                "with drop_last, there are fewer batches than ranks",
                "the data is a one-shot iterator that is used up, or a resume skipped all of it",
            ),
            remedies=(
                "give rank 0 the whole dataset, not a share of it",
                "turn drop_last off, or use fewer ranks",
                "give the loader a dataset that starts again on each iteration",
            ),
        )
        detail = "Rank 0 reads for all ranks (dispatch_batches), and has no batch for them."
        raise reporter.error(self.iteration, detail) from None


@PATCH.reproducer
def _reproduce() -> Seen:
    from accelerate import Accelerator, DataLoaderConfiguration
    from torch.utils.data import DataLoader

    from shimkit._rigs.ranks import results_of, run_ranks

    def iterate(rank: int) -> Any:
        dispatching = DataLoaderConfiguration(dispatch_batches=True)
        accelerator = Accelerator(cpu=True, dataloader_config=dispatching)
        return list(accelerator.prepare(DataLoader([1.0] * 4 * rank)))

    outcomes = run_ranks(iterate)
    first = outcomes[0]
    if first.error == "EmptyShardError":
        return Seen(False, "dispatching from an empty rank 0: EmptyShardError")
    if first.error == "TypeError" and "NoneType" in first.value:
        return Seen(True, "dispatching from an empty rank 0: a TypeError about NoneType")
    raise RuntimeError(f"neither the fault nor the guard: {results_of(outcomes)}")
