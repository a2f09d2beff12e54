"""The resume oracle.

Stop, save, rebuild the pipeline from scratch, load and go on, at any points: the rows must be those
of the uninterrupted, unpatched stream, in order.
"""

import io
import itertools
import math
from dataclasses import dataclass

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from shimkit._verify.oracles import read_with_resumes
from support import streams
from support.patches import PATCHES, ids_of, switched

EVERYTHING = ids_of("datasets")
# These mend the uninterrupted stream, so a resume is compared with the stream that they give.
ROW_PATCHES = [patch_id for patch_id in EVERYTHING if PATCHES[patch_id].topic == "rows"]
END = "end"  # A cut after the last item.
EXHAUSTED = "exhausted"  # A cut after the iterator has said that there is no more.


def only(patch_ids):
    return switched(on=patch_ids, off=[other for other in EVERYTHING if other not in patch_ids])


def plain(item):
    """Return an item of any format as lists and numbers."""
    if hasattr(item, "to_pydict"):
        return item.to_pydict()
    if hasattr(item, "keys"):
        return {key: plain(item[key]) for key in item}
    if hasattr(item, "tolist"):
        item = item.tolist()
    if isinstance(item, float) and math.isnan(item):  # A missing value must equal itself.
        return None
    return [plain(each) for each in item] if isinstance(item, list) else item


def _loader(workers, batch_size):
    def wrap(stream):
        return StatefulDataLoader(
            stream, batch_size=batch_size, num_workers=workers, collate_fn=plain
        )

    return wrap, iter


def _batches(**options):
    return lambda stream: stream, lambda stream: stream.iter(**options)


CONSUMERS = {
    "direct": (lambda stream: stream, iter),
    "iter": _batches(batch_size=4),
    "iter-dropping": _batches(batch_size=5, drop_last_batch=True),
    "loader": _loader(0, 2),
    "loader-1": _loader(1, None),
    "loader-2": _loader(2, 2),
}


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@dataclass(frozen=True)
class Pipeline:
    source: str = "table"
    steps: tuple = ()
    consumer: str = "direct"
    shards: int = 4
    rows: int = 24
    epoch: int = 0

    def __str__(self):
        epoch = [f"epoch{self.epoch}"] if self.epoch else []
        return "+".join([f"{self.source}{self.shards}", *self.steps, *epoch, self.consumer])

    def build(self):
        stream = streams.source(self.source, self.rows, self.shards)
        for step in self.steps:
            stream = streams.STEPS[step](stream)
        stream.set_epoch(self.epoch)
        return CONSUMERS[self.consumer][0](stream)

    def iterate(self, stream):
        return CONSUMERS[self.consumer][1](stream)

    def read(self, count=None, state=None):
        """Return up to `count` items from `state` on, and the state after them."""
        stream = self.build()
        if state is not None:
            stream.load_state_dict(state)
        items = self.iterate(stream)
        taken = [plain(item) for item in itertools.islice(items, count)]
        return taken, through_a_file(stream.state_dict())

    def reference(self):
        """Return the uninterrupted stream, or None if this release cannot run the pipeline."""
        with only(ROW_PATCHES):
            try:
                return self.read()[0]
            except Exception:  # noqa: BLE001 - upstream refuses pipelines in many ways
                return None

    def resumed(self, cuts, length):
        """Return all that is delivered over a chain of cuts in a stream of `length` items."""
        counts, left = [], length
        for cut in cuts:
            count = left if cut in (END, EXHAUSTED) else min(cut, left)
            left -= count
            # An exhausted loader rightly goes on to the next pass.
            counts.append(count + (cut == EXHAUSTED and not self.consumer.startswith("loader")))
        return list(itertools.chain(*read_with_resumes(self.read, [*counts, None])))


CHAINS = [(5, 5), (2, 1, 0, 3), (0, END, EXHAUSTED)]


def _grid():
    singles = [(), *((step,) for step in streams.STEPS)]
    pairs = [
        ("arrow", "map-batched"),
        ("arrow", "map-growing", "python", "filter"),
        ("numpy", "filter"),
        ("filter", "map-batched"),
        ("map-typed", "filter", "map"),
        ("skip", "take", "map"),
        ("concatenate", "map"),
        ("map", "interleave"),
        ("map", "node-split-3"),
        ("arrow", "node-split-3"),
        ("shuffle", "map-batched"),
        ("map", "shuffle", "batch"),
        ("map-stateful", "shuffle"),
        ("map-random", "select", "map-indices", "shuffle"),
        ("shuffle", "node-split-2"),
        ("shuffle", "arrow"),
        ("shuffle", "repeat"),
    ]
    for source, steps in itertools.product(streams.SOURCES, singles):
        yield Pipeline(source, steps)
    for source, steps in itertools.product(("table", "parquet"), pairs):
        yield Pipeline(source, steps)
    usual = [(), ("map",), ("filter",), ("arrow",), ("concatenate",), ("shuffle",)]
    for consumer, steps in itertools.product(list(CONSUMERS)[1:], usual):
        yield Pipeline("table", steps, consumer)
    for step in ("map", "filter", "select", "take", "interleave", "shuffle"):
        yield Pipeline("mixed", (step,), "loader-2")
    for steps in itertools.product(("map", "filter"), ("node-split-2", "shuffle")):
        yield Pipeline("mixed", steps)
    for consumer, steps in itertools.product(("direct", "loader-2"), [("map",), ("shuffle",)]):
        yield Pipeline("parquet", steps, consumer, epoch=1)


GRID = list(_grid())
