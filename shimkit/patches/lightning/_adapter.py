"""What Lightning's trainer and Fabric share: a rank's place, and one checkpoint for all ranks.

`job` is the trainer or the Fabric object.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from shimkit._loaders.exchange import Entries, Mailbox, from_all_ranks, merge
from shimkit._loaders.formats import read_entry
from shimkit._loaders.order import Draws
from shimkit._loaders.position import KEY, Entry, Layout, Place
from shimkit._loaders.protocols import Loader, batch_size_of, is_plain, reads_a_stream
from shimkit._loaders.resharing import needs_resharing
from shimkit._loaders.splits import split_of
from shimkit._loaders.torchdata_state import is_loader_state, is_stateful
from shimkit._shards.lockstep import Lockstep
from shimkit._streams.pipeline import State, is_a
from shimkit._streams.readers import streams_in
from shimkit.patching import Upstream, is_applied, temporarily

LAYOUT = "lightning-resume-layout"
# In the fit loop's state, if the epoch that counts as done was cut short. It holds the last
# metrics: the epoch's end may monitor one that its rest does not log again.
STOPPED = "shimkit_stopped"
WAY_ROUND = "set SHIMKIT_DISABLE='lightning-*resume*' to resume as Lightning would"
# Their saves are collectives, and more ranks than the first may write.
_SHARDED = ("DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy")


def data_parallel_rank_and_size(job: Any) -> tuple[int, int]:
    sharing = getattr(job.strategy, "distributed_sampler_kwargs", None) or {}
    return int(sharing.get("rank", job.global_rank)), int(
        sharing.get("num_replicas", job.world_size)
    )


def place_of(job: Any, loader: Loader) -> Place:
    rank, ranks = data_parallel_rank_and_size(job)
    accumulation = int(getattr(job, "accumulate_grad_batches", 1))
    split = split_of(loader.dataset, rank, ranks)
    layout = Layout(ranks, int(loader.num_workers), batch_size_of(loader), accumulation, split)
    return Place(int(job.global_rank), rank, layout)


def is_for_another_layout(job: Any, loader: Loader, entry: Entry | None) -> bool:
    return is_applied(LAYOUT) and needs_resharing(loader, place_of(job, loader), entry)


def entry_in(state: State) -> Entry | None:
    return read_entry(state[KEY], WAY_ROUND) if KEY in state else None


@contextlib.contextmanager
def gathering(job: Any) -> Iterator[Callable[[Entries], None]]:
    """Goes around a save. Each rank calls what it yields once, and the writers' entries fill up."""
    if any(is_a(job.strategy, name) for name in _SHARDED):
        yield _gather_everywhere
        return
    mailbox, writes = Mailbox(job.global_rank, job.world_size), []

    def note_write(write: Upstream, *args: Any, **kwargs: Any) -> Any:
        writes.append(functools.partial(write, *args, **kwargs))
        return write(*args, **kwargs)

    # A subclass's own way to save may need the other ranks, and so cannot be repeated.
    can_repeat = type(job.strategy).save_checkpoint.__qualname__ == "Strategy.save_checkpoint"
    with contextlib.ExitStack() as stack:
        if can_repeat and job.world_size > 1:
            stack.enter_context(temporarily(job.strategy, "save_checkpoint", note_write))
        try:
            yield mailbox.deliver
        finally:
            has_late_positions = mailbox.close()
    if has_late_positions and writes:
        writes[0]()


def _gather_everywhere(entries: Entries) -> None:
    for others in from_all_ranks(entries):
        merge(entries, others)


def training_loaders(fit_loop: Any) -> list[Any]:
    """Upstream forgets them in `test()` or `predict()`, and so do jobs that force a reload."""
    combined = fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def can_have_a_position(loader: Any) -> bool:
    return is_plain(loader) or is_stateful(loader)


def _reads_an_own_stream(loader: Any) -> bool:
    return reads_a_stream(loader) and streams_in(loader.dataset) != [loader.dataset]


def can_start_again(loader: Any) -> bool:
    """Say whether a pass can be dropped for a new one. Some datasets go on where they were."""
    if not is_plain(loader):
        return is_stateful(loader)
    return not _reads_an_own_stream(loader)


def over_own_streams(loaders: list[Any]) -> list[Any]:
    """Return the stateful loaders whose dataset is a stream of the job's own class."""
    return [x for x in loaders if is_stateful(x) and _reads_an_own_stream(x)]


def begin_a_pass_to_drop(begin: Upstream, fetcher: Any) -> Any:
    """Such a stream may go on where it was, or draw as it is opened. Let it lose nothing."""
    if not (loaders := over_own_streams(fetcher.combined_loader.flattened)):
        return begin(fetcher)
    with contextlib.ExitStack() as stack:
        for loader in loaders:
            stack.enter_context(Draws(loader).undone())
        stack.callback(setattr, fetcher, "prefetch_batches", fetcher.prefetch_batches)
        fetcher.prefetch_batches = 0
        return begin(fetcher)


def states_by_loader(fit_loop: Any, states: list[Any]) -> dict[int, int]:
    """Map the index of each of torchdata's training loaders to that of its state in `states`."""
    loaders = enumerate(training_loaders(fit_loop))
    saved = [
        (i, x) for i, x in loaders if hasattr(x, "state_dict") and hasattr(x, "load_state_dict")
    ]
    if len(saved) != len(states):
        return {}
    return {i: n for n, (i, x) in enumerate(saved) if is_stateful(x) and is_loader_state(states[n])}


class LoadedState(dict[str, Any]):
    """What a sharded load leaves in Fabric's state in place of a loader. It saves as the loader."""

    loader: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def unwrapped(value: Any) -> Any:
    """Return what is inside `shimkit.lockstep`."""
    return value.__wrapped__ if isinstance(value, Lockstep) else value


def is_fabrics_wrapper(value: Any) -> bool:
    return type(unwrapped(value)).__name__ == "_FabricDataLoader"


def loaders_in(state: Any) -> dict[str, Any]:
    """Return torchdata's loaders among the values of Fabric's state, from inside any wrapper."""
    loaders = {}
    for name, value in state.items() if isinstance(state, dict) else ():
        loader = value.loader if isinstance(value, LoadedState) else unwrapped(value)
        loaders[name] = loader._dataloader if is_fabrics_wrapper(loader) else loader
    return {name: loader for name, loader in loaders.items() if is_stateful(loader)}
