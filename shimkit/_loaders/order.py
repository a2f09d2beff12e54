"""Notes what the order of a pass is drawn from, so that a resumed job can draw it again.

That is the global generators, the samplers' own, the epochs of samplers and streams, and the seeds
of streams that were shuffled without one.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from shimkit._core.registry import is_applied
from shimkit._loaders.position import Order
from shimkit._loaders.protocols import Loader
from shimkit._state.random_state import (
    Variable,
    global_generators,
    torch_state_checksum,
    variable_of,
)
from shimkit._streams.epochs import advance_epoch
from shimkit._streams.pipeline import is_a
from shimkit._streams.readers import streams_in
from shimkit._streams.saved_seeds import seeds_of, take_seeds

WORKER_SEED = "worker seed"
AT_START = "as the stream was opened"
_STREAM_SEEDS = "seeds of the streams"
_GLOBAL = ("python", "numpy", "torch")
_AT_THE_SAVE = "seed and checksum of torch"
_STREAM_EPOCH = "epoch of stream"
_SEED_BYTES = 8  # The state of torch's generator begins with its seed.


def samplers_of(loader: Loader) -> list[Any]:
    """Return a loader's samplers, from the outermost wrapper inwards."""
    found: dict[int, Any] = {}
    waiting = [loader.sampler, loader.batch_sampler]
    while waiting:
        sampler = waiting.pop()
        if hasattr(sampler, "__dict__") and id(sampler) not in found:
            found[id(sampler)] = sampler
            waiting += map(vars(sampler).get, ("_sampler", "sampler", "batch_sampler"))
            if is_a(sampler, "DistributedSamplerWrapper"):  # Lightning's
                waiting.append(sampler.dataset)
    return list(found.values())


def _has_epoch(owner: Any) -> bool:
    return hasattr(owner, "set_epoch") and type(getattr(owner, "epoch", None)) is int


class Draws:
    """Everything that one loader's order can depend on."""

    def __init__(self, loader: Loader) -> None:
        self._variables = global_generators()
        for sampler in samplers_of(loader):
            kind = type(sampler).__name__
            for name, value in vars(sampler).items():
                if generator := variable_of(value):
                    self._variables[f"{kind}.{name}"] = generator
            if _has_epoch(sampler):
                epoch = functools.partial(getattr, sampler, "epoch")
                self._variables[f"{kind}.epoch"] = Variable(epoch, sampler.set_epoch)
        if generator := variable_of(loader.generator):
            self._variables["DataLoader.generator"] = generator
        self._streams = streams_in(loader.dataset)
        for index, stream in enumerate(self._streams or filter(_has_epoch, [loader.dataset])):
            epoch = functools.partial(getattr, stream, "epoch")
            self._variables[f"{_STREAM_EPOCH} {index}"] = Variable(
                epoch, functools.partial(advance_epoch, stream)
            )

    def now(self) -> Order:
        return {name: variable.get() for name, variable in self._variables.items()}

    def own(self) -> Order:
        """Return all that the next pass depends on, but for the global generators."""
        return {name: each.get() for name, each in self._variables.items() if name not in _GLOBAL}

    def for_the_next_pass(self) -> Order:
        return self.own() | {_AT_THE_SAVE: _seed_and_checksum()}

    def changed_since(self, before: Order) -> Order:
        """Return the part of `before` that has been drawn from, or moved on."""
        now = self.now()
        return {name: old for name, old in before.items() if not _is_same(old, now[name])}

    def set(self, order: Order) -> None:
        for name in order.keys() & self._variables.keys():
            self._variables[name].set(order[name])

    def stream_seeds(self) -> Order:
        """These are no variables: a seed on which the ranks have agreed must never be undone."""
        seeds = list(map(seeds_of, self._streams))
        return {_STREAM_SEEDS: seeds} if any(seeds) else {}

    def set_streams(self, order: Order) -> None:
        """Give the streams the epochs and the seeds that they had in the saved pass."""
        self.set(only_epochs(order))
        if is_applied("datasets-unseeded-resume"):
            for stream, seeds in zip(self._streams, order.get(_STREAM_SEEDS, ()), strict=False):
                take_seeds(stream, seeds)

    def set_stream_epochs(self, epochs: list[int]) -> None:
        """Take them from a loader's state, if that has one for each stream."""
        names = list(only_epochs(self._variables))
        if len(names) == len(epochs):
            self.set(dict(zip(names, epochs, strict=True)))

    def catch_up(self, order: Order) -> None:
        """Bring on whatever has started over. A generator with another seed is meant to differ."""
        for name, now in self.own().items():
            saved: Any = order.get(name, now)
            is_same_seed = hasattr(now, "equal") and _is_same(
                now[:_SEED_BYTES], saved[:_SEED_BYTES].cpu()
            )
            if is_same_seed or (isinstance(now, int) and now < saved):
                self._variables[name].set(saved)

    @contextlib.contextmanager
    def repeating(self, order: Order, next_order: Order | None = None) -> Iterator[Order]:
        """Draw as the saved job did. The global generators end up in the states that it yields."""
        before = {n: s for n, s in self.now().items() if n in _GLOBAL and n in order}
        goes_on = has_only_reseeded(next_order)  # Or it would draw the same for its next pass.
        self.set(order)
        start = self.now()
        try:
            yield before
        finally:
            drawn = self.changed_since(start) if goes_on else {}
            self.set({name: state for name, state in before.items() if name not in drawn})

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Leave no trace of a block's draws."""
        before = self.now()
        try:
            yield
        finally:
            self.set(self.changed_since(before))


def _seed_and_checksum() -> list[int]:
    import torch

    return [torch.initial_seed(), torch_state_checksum(torch.get_rng_state())]


def has_only_reseeded(next_order: Order | None) -> bool:
    """Say whether the job has the saved one's seed, and has not loaded its random state."""
    saved, (seed, checksum) = (next_order or {}).get(_AT_THE_SAVE), _seed_and_checksum()
    return bool(saved and saved[0] == seed and saved[1] != checksum)


def without_globals(order: Order) -> Order:
    return {name: state for name, state in order.items() if name not in _GLOBAL}


def only_epochs(order: Order) -> Order:
    return {name: state for name, state in order.items() if name.startswith(_STREAM_EPOCH)}


def _is_same(a: Any, b: Any) -> bool:
    return bool(a.equal(b) if hasattr(a, "equal") else a == b)
