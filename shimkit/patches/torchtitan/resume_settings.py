"""What torchtitan's loader does not save: its own settings, and the random state.

Each rank's state is one pickled string, so an entry inside it adds no key to the checkpoint.
"""

import contextlib
import pickle
from typing import Any

from shimkit._streams.loader_passes import pending_position
from shimkit._streams.loader_state import (
    Position,
    layout_of,
    position_to_load,
    with_positions,
)
from shimkit._streams.random_state import keeping_torch_generator
from shimkit.patches.torchtitan import resume_random
from shimkit.patches.torchtitan._datasets import LOADER
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "torchtitan-resume-settings",
    topic="resume",
    symptom="A resume with another batch size is silent, and one with another number of workers "
    "fails without naming the change.",
    cause="The loader's state does not record its settings.",
    cure="Saves the settings, and names those that have changed.",
    window=Window("0.1.0", "0.3.0", fault_is_older=True),
    warns_only=True,
    needs=("datasets", "torch", "torchdata"),
)


@PATCH.wraps(LOADER, "ParallelAwareDataloader.state_dict")
def add_settings(upstream: Upstream, self: Any) -> Any:
    # Straight after a load, this makes the iterator whose seed the uninterrupted job had drawn.
    with keeping_torch_generator() if pending_position(self) else contextlib.nullcontext():
        saved = upstream(self)
    own = resume_random.with_random_state(self, Position(skip=0))
    state = pickle.loads(saved[self._rank_id])
    state = with_positions(state, layout_of(self, self.dp_world_size), {self.dp_rank: own})
    return saved | {self._rank_id: pickle.dumps(state)}


@PATCH.wraps(LOADER, "ParallelAwareDataloader.load_state_dict")
def compare_settings(upstream: Upstream, self: Any, state_dict: dict[str, Any]) -> Any:
    if not state_dict or self._rank_id not in state_dict:
        return upstream(self, state_dict)
    state = pickle.loads(state_dict[self._rank_id])
    layout = layout_of(self, self.dp_world_size)
    position = position_to_load(state, self.dp_rank, layout, is_shared=True)
    result = upstream(self, state_dict)
    resume_random.restore_from(self, position)
    return result


@PATCH.reproducer
def resume_with_another_batch_size() -> Seen:
    from shimkit._rigs.torchtitan_resume import warnings_on_another_batch_size

    is_named = any("batch size was 1" in each for each in warnings_on_another_batch_size())
    return Seen(not is_named, f"another batch size is {'named' if is_named else 'not noticed'}")
