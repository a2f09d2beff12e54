import itertools
import logging
from typing import Any

from shimkit._streams.epochs import advance_epoch
from shimkit._streams.pipeline import TRACKER, State, at_start, since_oldest
from shimkit._streams.readers import STATEFUL_LOADERS, stream_states_in, streams_in
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-dead-checkpoint",
    topic="resume",
    symptom="A checkpoint that unpatched datasets 5.0.0 wrote after a resume restarts the stream "
    "in silence, on any release.",
    cause="It holds position zero, beside the loader's true count of the batches delivered.",
    cure="Has a StatefulDataLoader that loads one read and discard that many batches.",
    window=since_oldest(fault_since="3.4.0"),
    upstream=f"{TRACKER}/issues/8308",
    needs=("torch", "torchdata"),
)

_logger = logging.getLogger("shimkit")


@PATCH.wraps(STATEFUL_LOADERS, "StatefulDataLoader._get_iterator")
def replay_counted_batches(upstream: Upstream, self: Any) -> Any:
    state, stream = self.next_iter_state, self.dataset
    positions = stream_states_in(state)
    # Only a bare stream: one inside a wrapper may rightly be unread.
    if not (positions and all(map(at_start, positions)) and streams_in(stream) == [stream]):
        return upstream(self)
    epoch, count = max(each["epoch"] for each in positions), _batches_counted(state)
    if not count or epoch < stream.epoch:  # The job has moved on from that epoch.
        return upstream(self)
    _logger.warning(
        "%s: this checkpoint has lost its position, so its %d batches are read again and discarded",
        PATCH.id,
        count,
    )
    advance_epoch(stream, epoch)
    self.next_iter_state = stream._starting_state_dict = None
    batches = upstream(self)
    next(itertools.islice(batches, count, count), None)
    return batches


def _batches_counted(state: State) -> int:
    if state.get("_iterator_finished"):
        return 0
    if snapshot := state.get("_snapshot"):
        steps = snapshot["_snapshot_step"]
        return int(steps and steps + state["_steps_since_snapshot"])
    return int(state["_num_yielded"])


@PATCH.reproducer
def load_a_dead_checkpoint() -> Seen:
    from shimkit._rigs.streams import ROWS, compare, loader, numbers, source

    first, resumed = loader(source(), workers=0), loader(source(), workers=0)
    before = numbers(itertools.islice(first, 5))
    # What 5.0.0 leaves behind, made in a way that works on every release.
    resumed.load_state_dict(first.state_dict() | {"dataset_state": source().state_dict()})
    return compare(before, numbers(resumed), list(range(ROWS)))
