"""Finishes the epoch of a map-style dataset on another layout.

The ranks draw the old job's order again, and their own samplers share out what is left of it.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from shimkit._loaders.order import Draws
from shimkit._loaders.passes import Pass
from shimkit._loaders.position import Position, Sampling, TableOrigin
from shimkit._loaders.protocols import Batches, Loader
from shimkit._loaders.sampling import samplers_in
from shimkit._loaders.sources import Source
from shimkit._state.checksum import checksum

GENERATOR = "RandomSampler.generator"
IN_ORDER = "range"


def length_of_rest(loader: Loader, origin: TableOrigin) -> int:
    return len(
        samplers_in(loader).share_of(range(origin["done"], origin["sampling"]["length"] or 0))
    )


class TableRest(Source):
    repeats_the_pass = True

    def __init__(
        self, loader: Loader, saved: Position, origin: TableOrigin, now: Sampling, patch_id: str
    ) -> None:
        super().__init__(loader, saved._replace(rows=0, state=None, origin=origin), patch_id)
        self._loader, self._origin, self._now = loader, origin, now
        self.length = length_of_rest(loader, origin)

    def begin(self, this: Pass, batches: Batches) -> None:
        if not self.position.has_ended:
            this.order, this.indices, this.origin_after = {}, self._indices(), self.origin_after

    def begins_as_it_did(self) -> bool:
        """Compare rank 0's first batch, for a sampler that may have resumed by itself."""
        then = self._origin["sampling"]
        with Draws(self._loader).undone():
            first = self._order(is_trial=True)[: then["per_batch"] : then["ranks"]]
        return self._origin["first_batch"] in (checksum(first), checksum(next(iter(first), None)))

    def origin_after(self, batches: int) -> TableOrigin:
        return self._origin | {"done": self._origin["done"] + batches * self._now["per_batch"]}

    def _indices(self) -> Iterator[Any]:
        rest = self._order()[self._origin["done"] :]
        yield from samplers_in(self._loader).share_of(rest)

    def _order(self, *, is_trial: bool = False) -> Sequence[Any]:
        from torch.utils.data import DistributedSampler

        then, sampler = self._origin["sampling"], self._old_sampler()
        with Draws(self._loader).repeating(self._origin["order"]):
            items = list(copy.copy(sampler) if is_trial else sampler)
        if not then["distributed"].get("shuffle"):
            return items
        shuffled = DistributedSampler(items, 1, 0, seed=then["distributed"]["seed"])
        shuffled.set_epoch(then["distributed"]["epoch"])
        return [items[place] for place in shuffled]

    def _old_sampler(self) -> Any:
        """Lightning has another class on one rank than on several, and accelerate a generator."""
        import torch

        then, sampler = self._origin["sampling"], samplers_in(self._loader).order
        if then["kind"] == IN_ORDER:
            return range(then["length"] or 0)
        if then["kind"] == "RandomSampler":
            state, generator = self._origin["order"].get(GENERATOR), None
            if state is not None:  # If the job has one, it must move on for the next epoch.
                generator = getattr(sampler, "generator", None) or torch.Generator()
                generator.set_state(state.cpu())
            replacement = then["settings"]["replacement"]
            return torch.utils.data.RandomSampler(
                range(then["rows"]), replacement, then["length"], generator
            )
        if then["kind"] == "LengthGroupedSampler":  # transformers', which sorts within batches.
            sampler = copy.copy(sampler)
            sampler.batch_size = then["settings"]["batch_size"]
        return sampler
