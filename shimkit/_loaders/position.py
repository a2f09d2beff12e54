"""Where a job is in its data, and the plain data that a checkpoint holds of it."""

import sys
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypedDict

from shimkit._core.registry import REGISTRY, is_applied
from shimkit._loaders.shares import Progress
from shimkit._streams.pipeline import State

KEY = "shimkit"
FORMAT = 2

# The states of the generators, and the epochs, that decide the order of a pass. See order.py.
Order = dict[str, Any]

# Rank 0 reads for all, or each rank reads all and keeps some rows. Or each reads its own data: made
# by accelerate's `shard()`, by `split_dataset_by_node`, or in a way that we cannot see.
Split = Literal["dispatch", "rows", "shards", "nodes", "own"]


class Layout(NamedTuple):
    """The settings that decide which rows a batch holds."""

    ranks: int  # The data-parallel ones. Peers in any other parallelism share their readers.
    workers: int
    batch_size: int  # 1 where the loader does not say, so that a batch counts as a row.
    accumulation: int = 1
    split: Split = "own"

    def changes_since(self, saved: "Layout") -> str:
        """Name the changes that can put other rows into a batch, or return an empty string."""
        names = {
            "ranks": "data-parallel world size",
            "batch_size": "batch size",
            "workers": "number of workers",
        }
        if saved.ranks == self.ranks > 1 and 1 in (saved.readers, self.readers):
            names["split"] = "split between the ranks"
        pairs = {name: (getattr(saved, each), getattr(self, each)) for each, name in names.items()}
        changed = [f"the {name} was {a} and is now {b}" for name, (a, b) in pairs.items() if a != b]
        return ", and ".join(changed)

    @property
    def readers(self) -> int:
        """Return the number of different streams that the ranks read."""
        return 1 if self.split in ("dispatch", "rows") else self.ranks

    @property
    def slots(self) -> int:
        """Return the rows that are taken from one of those streams at a time."""
        return self.batch_size * (self.ranks if self.split == "rows" else 1)

    @property
    def has_one_order(self) -> bool:
        """Say whether a stream's rows come in its own order, whatever the ranks and batches."""
        return self.workers <= 1 and self.readers == 1


class Place(NamedTuple):
    """Which part of a job this process is."""

    process: int
    rank: int  # Data-parallel.
    layout: Layout


class Sampling(TypedDict):
    """What gives the one order in which all ranks read a map-style dataset. See sampling.py."""

    kind: str  # The class of the innermost sampler. The job's own begin with "own".
    settings: dict[str, Any]  # Its numbers.
    distributed: dict[str, Any]  # Those of a DistributedSampler around it.
    rows: int  # Of the dataset.
    length: int | None  # Of the order, if that has been asked for.
    has_batches: bool  # Whether the order is one of whole batches.
    ranks: int  # That share it out.
    per_batch: int  # What they take of it together, for one batch each.


class TableOrigin(TypedDict):
    """How an epoch of a map-style dataset began, before the layout changed."""

    sampling: Sampling
    order: Order
    first_batch: int | None
    done: int  # Of that order.


class StreamOrigin(TypedDict):
    """How an epoch of a stream began, before the layout changed. See shares.py."""

    layout: dict[str, Any]
    history: list[Progress]
    slots: int  # That this rank has consumed of its share.
    readers: dict[str, dict[str, Any]]  # The positions of those that it takes rows from.


class Position(NamedTuple):
    """Where one rank's loader is."""

    process: int = 0
    rank: int = 0
    layout: dict[str, Any] | None = None  # Its batch size or workers may not be rank 0's.
    epoch: int | None = None  # As the trainer counts it, if it does.
    rows: int = 0  # Consumed in this pass.
    has_ended: bool = False
    state: State | None = None  # A stateful loader's, from some rows earlier.
    rows_since_state: int = 0  # Without a state, since the start of the pass.
    first_batch: int | None = None  # A checksum: the evidence that the data has started over.
    order: Order | None = None  # Of this pass.
    next_order: Order | None = None  # Of the pass after it.
    sampling: Sampling | None = None
    # Those of the dataset and the job's own samplers, as its first pass began and as this one did.
    numbers: list[dict[str, Any]] | None = None
    origin: TableOrigin | StreamOrigin | None = None  # In the rest of such an epoch.
    # By patch id: random states, the dispatcher's padding, and Trainer's snapshots for a seek.
    extras: dict[str, Any] = {}  # noqa: RUF012 - never changed in place


class Stamp(TypedDict):
    """Ties the positions of several ranks to one save."""

    attempt: str
    save: int


class Entry(TypedDict):
    """What a checkpoint holds for one loader."""

    format: int
    stamp: Stamp
    layout: dict[str, Any]
    versions: dict[str, str]
    patches: list[str]
    positions: dict[str, dict[str, Any]]  # By the process.


def new_entry(stamp: Stamp, layout: Layout, positions: Iterable[Position]) -> Entry:
    libraries = [each for each in REGISTRY.libraries() if set(each.packages) & sys.modules.keys()]
    packages = ["shimkit", "torch", *(name for each in libraries for name in each.packages)]
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in packages}
    return Entry(
        format=FORMAT,
        stamp=stamp,
        layout=layout._asdict(),
        versions={name: str(version) for name, version in versions.items() if version},
        patches=[i for each in libraries for i in REGISTRY.ids_of(each) if is_applied(i)],
        positions={str(p.process): p._asdict() | {"layout": layout._asdict()} for p in positions},
    )


def layout_in(entry: Entry) -> Layout:
    return Layout(**entry["layout"])


def layout_for(entry: Entry, place: Place) -> Layout:
    """Return the layout that this process saved, or else the first one's."""
    own = entry["positions"].get(str(place.process), {}).get("layout")
    return Layout(**own or entry["layout"])


def positions_in(entry: Entry) -> list[Position]:
    """Return the positions, with that of the lowest process first."""
    return sorted(
        (Position(**each) for each in entry["positions"].values()), key=lambda p: p.process
    )


def without_entry(state: State) -> State:
    return {key: value for key, value in state.items() if key != KEY}
