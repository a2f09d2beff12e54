"""Takes a `StatefulDataLoader` to a loaded state, for one pass.

The trainers' patches rely on it. They leave a position with the loader's tracker (`_loaders/`),
and here the loader goes to it, and begins the next pass whole. Other loaders only get their count
corrected.
"""

import contextlib
from typing import Any

from shimkit._loaders.choosing import upstreams_position
from shimkit._loaders.messages import Report, describe_progress
from shimkit._loaders.order import Draws
from shimkit._loaders.position import Layout
from shimkit._loaders.protocols import StatefulLoader, batch_size_of
from shimkit._loaders.sources import StateSource, discard
from shimkit._loaders.torchdata_state import batches_in, is_loader_state
from shimkit._loaders.tracker import follow_passes, pass_of, track
from shimkit._state.random_state import keeping_torch_generator
from shimkit._streams.pipeline import State
from shimkit._streams.readers import streams_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "torchdata-resumed-pass",
    topic="resume",
    symptom="The second resume within one pass skips rows, if the dataset has no state of its own.",
    cause="The loader replays its batches so far, and counts them a second time.",
    cure="Corrects the count. For the trainers' patches, it also makes a loaded position count for "
    "exactly one pass.",
    window=Window("0.8.0"),
    needs=("torch",),
)

_MODULE = "torchdata.stateful_dataloader.stateful_dataloader"


def _source_of(loader: StatefulLoader) -> StateSource | None:
    tracker, state = track(loader), loader.next_iter_state
    if tracker.source and state is not None and state is not tracker.source.position.state:
        tracker.resume(None)  # Someone has loaded another state since.
    return tracker.source if isinstance(tracker.source, StateSource) else None


@PATCH.wraps(_MODULE, "StatefulDataLoader._get_iterator")
def go_to_the_position(upstream: Upstream, self: StatefulLoader) -> Any:
    tracker, state = track(self), self.next_iter_state
    source = _source_of(self) if tracker.is_resuming else None
    if state is None and source is None:
        return upstream(self)
    if state and source is None and is_loader_state(state):  # The job has loaded it itself.
        _report(self, state)
    # The saved job had drawn this iterator's seed already.
    with tracker.loading(), keeping_torch_generator() if source else contextlib.nullcontext():
        batches = upstream(self)
        excess = batches._num_yielded - batches_in(state or {})
        batches._num_yielded -= excess
        if excess and (snapshot := getattr(batches, "_snapshot", None)):
            batches._snapshot = snapshot | {"_snapshot_step": snapshot["_snapshot_step"] - excess}
        if source:
            discard(batches, source.position.rows_since_state // batch_size_of(self))
    if this := pass_of(batches):
        this.fetched, this.order = batches._num_yielded, (source and source.position.order) or {}
    return batches


def _report(loader: StatefulLoader, state: State) -> None:
    layout = Layout(ranks=1, workers=loader.num_workers, batch_size=batch_size_of(loader))
    progress = describe_progress(loader, upstreams_position(state, layout.batch_size), layout)
    Report(f"{progress} on this rank").say(PATCH.id, "from the loader's saved state")


@PATCH.wraps(_MODULE, "StatefulDataLoader.__iter__")
def start_a_pass(upstream: Upstream, self: StatefulLoader) -> Any:
    tracker, source = track(self), _source_of(self)
    if source is None:
        return upstream(self)
    is_made = self._initial_iter_for_state_dict  # By a save straight after the load.
    if source.position.has_ended and (tracker.is_resuming or is_made):
        # The dataset and sampler still get their states, for what the next pass inherits.
        with Draws(self).undone() if source.position.next_order else contextlib.nullcontext():
            self.state_dict()
        self._initial_iter_for_state_dict = False
    elif is_made:
        return upstream(self)
    elif tracker.is_resuming:  # For the first time, or again after a look at the data.
        self._iterator, self.next_iter_state = None, source.position.state
        return upstream(self)
    tracker.resume(None)
    streams = streams_in(self.dataset)
    for stream in streams:
        stream._starting_state_dict = None
    if streams and self.persistent_workers:
        self._iterator = None  # These workers hold copies of the stream, with the loaded state.
    return upstream(self)


follow_passes(PATCH)


@PATCH.reproducer
def resume_twice() -> Seen:
    import logging
    from collections.abc import Iterator

    from torch.utils.data import IterableDataset
    from torchdata.stateful_dataloader import StatefulDataLoader

    from shimkit._rigs.reproducing import judge

    class Rows(IterableDataset):  # type: ignore[misc]
        def __iter__(self) -> Iterator[int]:
            return iter(range(20))

    logging.getLogger(_MODULE).setLevel(logging.ERROR)  # It says that it replays.
    state: dict[str, Any] = {}
    rows = []
    for _ in range(3):
        loader = StatefulDataLoader(Rows())
        loader.load_state_dict(state)
        rows.append(int(next(iter(loader))))
        state = loader.state_dict()
    text = f"resumed after each row, it delivers rows {rows}"
    return judge(rows, healthy=[0, 1, 2], faulty=rows == [0, 1, 3], text=text)
