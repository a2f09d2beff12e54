from typing import Any

from shimkit._streams.pipeline import TRACKER, State, at_start, since_oldest
from shimkit.patching import Patch, Seen, Upstream, warn_once

PATCH = Patch(
    "datasets-dead-checkpoint",
    topic="resume",
    symptom="A checkpoint that unpatched datasets 5.0.0 wrote after a resume restarts the stream "
    "in silence, on any release.",
    cause="It says that batches were delivered, yet holds position zero. The true one is lost.",
    cure="Warns when a StatefulDataLoader loads one, and says what to do.",
    window=since_oldest(fault_since="3.4.0"),
    warns_only=True,
    upstream=f"{TRACKER}/issues/8308",
    needs=("torch", "torchdata"),
)


@PATCH.wraps(
    "torchdata.stateful_dataloader.stateful_dataloader", "StatefulDataLoader.load_state_dict"
)
def warn_of_dead_checkpoint(upstream: Upstream, self: Any, state_dict: State) -> Any:
    if batches := _batches_forgotten(state_dict):
        warn_once(
            f"This checkpoint counts {batches} batches delivered, but its dataset position is "
            "zero, so the data will start over. Unpatched datasets 5.0.0 writes such dead "
            "checkpoints after a resume. Go back to one from before the job's first resume, or "
            f"read and discard {batches} batches before training. Later checkpoints will be sound.",
            key=PATCH.id,
        )
    return upstream(self, state_dict)


def _batches_forgotten(state: Any) -> int:
    if not isinstance(state, dict) or state.get("_iterator_finished"):
        return 0
    if snapshot := state.get("_snapshot"):
        batches = snapshot.get("_snapshot_step", 0)
        readers = list(snapshot.get("_worker_snapshots", {}).values())
    else:
        batches, readers = state.get("_num_yielded", 0), [state]
    # Only a bare IterableDataset: one inside a wrapper may rightly be unread.
    positions = [(reader or {}).get("dataset_state") for reader in readers]
    are_zero = [isinstance(p, dict) and "examples_iterable" in p and at_start(p) for p in positions]
    return int(batches) if are_zero and all(are_zero) else 0


@PATCH.reproducer
def load_a_dead_checkpoint() -> Seen:
    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.streams import loader, numbers, shimkit_warnings, source

    first, resumed = loader(source(), workers=0), loader(source(), workers=0)
    next(iter(first))
    # What 5.0.0 leaves behind, made in a way that works on every release.
    dead = first.state_dict() | {"dataset_state": source().state_dict()}
    with shimkit_warnings() as warned:
        resumed.load_state_dict(dead)
    text = f"starts over, {'with a warning' if warned else 'in silence'}"
    return judge(len(warned), healthy=1, faulty=not warned and numbers(resumed)[0] == 0, text=text)
