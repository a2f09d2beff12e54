"""Gives a shuffle or a random interleaving that was made without a seed another seed, later on.

From 4.6.0 on, `shuffle()` reorders the shards at once, and `shard()` picks from that order. So the
step that such a call makes keeps its *origin*: the call, and the input that it was made on. To
change a seed, the calls are made again. An origin is plain data, and survives copies and pickles.
"""

import copy
import itertools
import os
import random
import socket
import sys
from collections.abc import Iterator
from typing import Any, TypedDict

from shimkit._core.patch import Patch, Upstream
from shimkit._core.registry import is_applied
from shimkit._streams.pipeline import MODULE, inputs, shallow_copy, worker_info
from shimkit._streams.readers import streams_in
from shimkit._streams.steps import keeps_shard_order, random_state

_ORIGIN = "shimkit_origin"


class Draw(TypedDict):
    """The seed that was drawn for one step."""

    id: int  # The seed that it had first.
    seed: int
    step: str
    reorders_shards: bool
    process_id: int  # Of the process that drew it, or 0 once others have it too.


class _Origin(TypedDict):
    method: str  # Empty for an interleaving, which only holds its generator.
    input: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    draw: Draw | None


# By the id of a draw. Every stream that is derived from that step follows, before its next pass.
_new_seeds: dict[int, int] = {}
_shared_draws: set[int] = set()  # The ids of those whose seed is for all ranks.
_draws_in_worker = itertools.count()


def draws_in(root: Any) -> Iterator[Draw]:
    waiting = [root]
    while waiting:
        step = waiting.pop()
        origin: _Origin | None = getattr(step, _ORIGIN, None)
        if origin and origin["draw"]:
            yield origin["draw"]
        waiting += [origin["input"]] if origin and origin["method"] else inputs(step)


def set_seed(draw: Draw, seed: int, *, for_all_ranks: bool = True) -> None:
    _new_seeds[draw["id"]], draw["process_id"] = seed, 0
    if for_all_ranks:
        _shared_draws.add(draw["id"])


def is_shared(draw: Draw) -> bool:
    return draw["id"] in _shared_draws


def is_private(draw: Draw) -> bool:
    """Say whether only this rank has the seed. Ranks that were forked after the draw share it."""
    this_rank = (os.getpid(), os.getppid() if worker_info() else None)
    return draw["id"] not in _new_seeds and draw["process_id"] in this_rank


def state_of(seed: int) -> str:
    return str(_generator(seed).bit_generator.state)


def follow_new_seeds(dataset: Any) -> bool:
    """Rebuild the dataset's steps if one has been given another seed, and say whether it was."""
    draws = draws_in(dataset._ex_iterable) if _new_seeds else ()
    stale = [draw for draw in draws if _new_seeds.get(draw["id"], draw["seed"]) != draw["seed"]]
    # Up to 4.5.0, the dataset holds the generator of its last shuffle too.
    shuffling = getattr(dataset, "_shuffling", None)
    for draw in stale:
        if random_state(shuffling) == state_of(draw["seed"]):
            generator = _generator(_new_seeds[draw["id"]])
            dataset._shuffling = shallow_copy(shuffling, generator=generator)
    if stale:
        dataset._ex_iterable = _rebuilt(dataset._ex_iterable)
    return bool(stale)


def _rebuilt(step: Any) -> Any:
    if not any(draws_in(step)):
        return step
    origin: _Origin | None = copy.copy(getattr(step, _ORIGIN, None))
    if origin and (draw := origin["draw"]) and draw["id"] in _new_seeds:
        origin["draw"] = draw = {**draw, "seed": _new_seeds[draw["id"]], "process_id": 0}
        origin["args"] = (None, _generator(draw["seed"]), *origin["args"][2:])
        step = shallow_copy(step, generator=_generator(draw["seed"]))
    if origin and origin["method"]:
        origin["input"] = _rebuilt(origin["input"])
        method = getattr(sys.modules[MODULE].IterableDataset(origin["input"]), origin["method"])
        step = method(*copy.deepcopy(origin["args"]), **origin["kwargs"])._ex_iterable
    elif hasattr(step, "ex_iterable"):
        step = shallow_copy(step, ex_iterable=_rebuilt(step.ex_iterable))
    else:
        step = shallow_copy(step, ex_iterables=list(map(_rebuilt, step.ex_iterables)))
    return shallow_copy(step, **{_ORIGIN: origin}) if origin else step


def track_draws(patch: Patch) -> None:
    """Declare the wrappers that note origins, and that follow new seeds before each pass."""
    # The others tell an unseeded call by its arguments.
    keep_splits = ("datasets-concatenation-split", "datasets-interleaving-split")
    patch.wraps(MODULE, "IterableDataset.shuffle", inside=keep_splits)(_shuffle)
    patch.wraps(MODULE, "IterableDataset.shard")(_shard)
    patch.wraps(MODULE, "IterableDataset.reshard", optional=True)(_reshard)
    patch.wraps(MODULE, "_interleave_iterable_datasets", inside=keep_splits)(_interleave)
    patch.wraps(MODULE, "IterableDataset.__iter__")(_before_pass)
    patch.wraps(MODULE, "IterableDataset.iter")(_before_pass)
    patch.wraps("torch.utils.data.dataloader", "_BaseDataLoaderIter.__init__")(_before_loading)


def _shuffle(
    upstream: Upstream,
    self: Any,
    seed: Any = None,
    generator: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    draw = None
    if seed is None and generator is None:
        draw = _draw("shuffle", reorders_shards=_would_reorder_shards(self))
        generator = _generator(draw["seed"])
        # Up to 4.5.0, upstream refuses to split a shuffle that was not given a number.
        seed = draw["seed"] if is_applied("datasets-unseeded-split") else None
    return _with_origin(upstream, self, "shuffle", (seed, generator, *args), kwargs, draw)


def _would_reorder_shards(dataset: Any) -> bool:
    # Up to 4.5.0, the order of the shards is the dataset's business, and a mix forgets it.
    if hasattr(dataset, "_shuffling") or keeps_shard_order(dataset._ex_iterable):
        return False
    try:
        return bool(dataset._ex_iterable.num_shards > 1)
    except NotImplementedError:  # A source of the user's own, which nothing can share out.
        return False


def _shard(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    return _with_origin(upstream, self, "shard", args, kwargs, None)


def _reshard(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    return _with_origin(upstream, self, "reshard", args, kwargs, None)


def _with_origin(
    upstream: Upstream,
    dataset: Any,
    method: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    draw: Draw | None,
) -> Any:
    below = dataset._ex_iterable
    if not (draw or any(draws_in(below))):
        return upstream(dataset, *args, **kwargs)
    origin = _Origin(method=method, input=below, args=copy.deepcopy(args), kwargs=kwargs, draw=draw)
    result = upstream(dataset, *args, **kwargs)
    setattr(result._ex_iterable, _ORIGIN, origin)
    return result


def _interleave(
    upstream: Upstream,
    datasets: Any,
    probabilities: Any = None,
    seed: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if seed is not None or probabilities is None:
        return upstream(datasets, probabilities, seed, *args, **kwargs)
    draw = _draw("random interleaving", reorders_shards=False)
    mixed = upstream(datasets, probabilities, draw["seed"], *args, **kwargs)
    origin = _Origin(method="", input=None, args=(), kwargs={}, draw=draw)
    setattr(mixed._ex_iterable, _ORIGIN, origin)
    return mixed


def _draw(step: str, *, reorders_shards: bool) -> Draw:
    entropy: random.Random = random.SystemRandom()
    worker = worker_info()
    is_shared_out = reorders_shards and worker and worker.num_workers > 1
    if is_shared_out and is_applied("datasets-unseeded-split"):
        # Each worker builds the stream and takes its share of the shards, so they need one order.
        loader = socket.gethostname(), os.getppid(), worker.seed - worker.id
        entropy = random.Random(f"{loader} {next(_draws_in_worker)}")
    seed = entropy.getrandbits(63)
    return Draw(
        id=seed, seed=seed, step=step, reorders_shards=reorders_shards, process_id=os.getpid()
    )


def _generator(seed: int) -> Any:
    import numpy as np

    return np.random.default_rng(seed)


def _before_pass(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    follow_new_seeds(self)
    return upstream(self, *args, **kwargs)


def _before_loading(upstream: Upstream, self: Any, loader: Any) -> Any:
    """A worker that is spawned does not know the new seeds."""
    for stream in streams_in(loader.dataset):
        follow_new_seeds(stream)
    return upstream(self, loader)
