"""What torchtitan's loader does not save: its own settings, and the random state.

Each rank's state is one pickled string, so an entry inside it adds no key to the checkpoint.
"""

import pickle
from typing import Any

from shimkit._loaders.choosing import choose_position, open_report
from shimkit._loaders.formats import UNSTAMPED, read_entry
from shimkit._loaders.position import KEY, Layout, Place, new_entry
from shimkit._loaders.protocols import batch_size_of
from shimkit._loaders.sources import StateSource
from shimkit._loaders.torchdata_state import is_stateful
from shimkit._loaders.tracker import track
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


def _place_of(loader: Any) -> Place:
    """Model-parallel peers save under one key, so they have to save the same."""
    layout = Layout(loader.dp_world_size, loader.num_workers, batch_size_of(loader))
    return Place(loader.dp_rank, loader.dp_rank, layout)


@PATCH.wraps(LOADER, "ParallelAwareDataloader.state_dict")
def add_settings(upstream: Upstream, self: Any) -> Any:
    saved, place = upstream(self), _place_of(self)
    state = pickle.loads(saved[self._rank_id])
    position = track(self).position(self, place, state)._replace(state=None)  # It lies beside this.
    entry = new_entry(UNSTAMPED, place.layout, [position])
    return saved | {self._rank_id: pickle.dumps(state | {KEY: entry})}


@PATCH.wraps(LOADER, "ParallelAwareDataloader.load_state_dict")
def compare_settings(upstream: Upstream, self: Any, state_dict: dict[str, Any]) -> Any:
    if not state_dict or self._rank_id not in state_dict:
        return upstream(self, state_dict)
    state, place = pickle.loads(state_dict[self._rank_id]), _place_of(self)
    entry = read_entry(state[KEY], f"disable {PATCH.id}") if KEY in state else None
    open_report(self, place, entry, state, is_first=True)
    position = choose_position(self, place, entry, state, PATCH.id, is_own_state=True)
    result = upstream(self, state_dict)
    if position and is_stateful(self):
        track(self).resume(StateSource(self, position._replace(state=state), PATCH.id))
    return result


@PATCH.reproducer
def resume_with_another_batch_size() -> Seen:
    from shimkit._rigs.torchtitan_resume import warnings_on_another_batch_size

    is_named = any("batch size was 1" in each for each in warnings_on_another_batch_size())
    return Seen(not is_named, f"another batch size is {'named' if is_named else 'not noticed'}")
