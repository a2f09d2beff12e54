"""Lightning ends an epoch on each rank by itself, so uneven shards hang or drift apart.

The ranks agree on the training loaders' lengths, and vote on each batch (`_shards/lockstep.py`).
The vote is below Lightning's prefetch, so all ranks agree on which batch is the last.
"""

import functools
import math
from typing import Any
from weakref import WeakSet

from shimkit._shards.collectives import has_peers
from shimkit._shards.lockstep import all_have_a_batch, mark_finished, shortest_length
from shimkit.patches.lightning._packages import TRAINER, wraps_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-even-epochs",
    topic="shards",
    opt_in=True,
    symptom="When one rank has fewer batches than another, fit() hangs at the end of the epoch, or "
    "the ranks drift into different epochs.",
    cause="Each rank ends an epoch when its own loader does.",
    cure="Ends each training epoch on all ranks where the first runs out, and says once what went "
    "unread. Adds one vote a batch, on a Gloo group of its own.",
    window=Window("2.2.0", fault_is_older=True),
    upstream="https://github.com/Lightning-AI/pytorch-lightning/issues/20404",
    needs=("torch",),
)

_voting_loops: WeakSet[Any] = WeakSet()
_setting_up: list[Any] = []
_wraps = functools.partial(wraps_in, TRAINER, PATCH)


@_wraps("loops.fit_loop", "_FitLoop.setup_data")
def _setup_data(upstream: Upstream, self: Any) -> Any:
    trainer = self.trainer
    flag = "allow_zero_length_dataloader_with_multiple_devices"
    allows_empty = any(
        getattr(each, flag, False) for each in (trainer.lightning_module, trainer.datamodule)
    )
    if trainer.world_size == 1 or allows_empty or not has_peers():
        _voting_loops.discard(self)
        return upstream(self)
    _voting_loops.add(self)
    _setting_up.append(self)
    try:
        return upstream(self)
    finally:
        _setting_up.pop()


@_wraps("trainer.connectors.data_connector", "_parse_num_batches")
def _parse_num_batches(upstream: Upstream, stage: Any, *args: Any, **kwargs: Any) -> Any:
    """A loader with a length is never asked for a batch beyond it, so there would be no vote."""
    limit = upstream(stage, *args, **kwargs)
    if not (_setting_up and stage == "train"):
        return limit
    shortest = shortest_length(None if math.isinf(limit) else limit, PATCH.id)
    return limit if shortest is None else shortest


@_wraps("loops.fetchers", "_DataFetcher.__next__")
def _fetch(upstream: Upstream, self: Any) -> Any:
    # With `training_step(dataloader_iter)`, the ranks need not fetch at the same times.
    if not (hasattr(self, "batches") and any(loop._data_fetcher is self for loop in _voting_loops)):
        return upstream(self)
    fetched, loaders = self.fetched, self.combined_loader
    try:
        batch = upstream(self)
    except StopIteration:
        all_have_a_batch(False, fetched, loaders, PATCH.id)
        raise
    if all_have_a_batch(True, fetched, loaders, PATCH.id):
        return batch
    self.fetched, self.done = fetched, True
    for loader in loaders.flattened:
        mark_finished(loader)
    raise StopIteration


@PATCH.reproducer
def _reproduce() -> Seen:
    from shimkit._rigs.lightning_model import fit_on_two_ranks
    from shimkit._rigs.ranks import results_of

    outcomes = fit_on_two_ranks([1.0] * 4, [1.0] * 2, max_steps=4)
    epochs = [epoch for epoch, _ in results_of(outcomes)]
    if epochs not in ([1, 2], [2, 2]):
        raise RuntimeError(f"neither the fault nor the cure: {epochs}")
    text = f"with 4 and 2 batches, the ranks have done {epochs[0]} and {epochs[1]} epochs at step 4"
    return Seen(epochs == [1, 2], text)
