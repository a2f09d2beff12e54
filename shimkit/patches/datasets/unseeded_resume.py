from typing import Any

from shimkit._streams.checkpoint import KEEP_STATES, keep_marks, saved_marks
from shimkit._streams.marks import PREFIX
from shimkit._streams.pipeline import MODULE, State, since_oldest
from shimkit._streams.readers import STATEFUL_LOADERS, stream_states_in, streams_in
from shimkit._streams.saved_seeds import SeedsMark, seeds_of, take_seeds
from shimkit._streams.unseeded import track_draws
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-unseeded-resume",
    topic="resume",
    symptom="A shuffle without a seed resumes in another order of the shards, so it repeats some "
    "rows and loses others.",
    cause="The state holds a position in an order, and not the seed of that order.",
    cure="Saves the seed that was drawn, and builds the shuffle again with it on loading, or "
    "before a trainer replays the stream.",
    window=since_oldest(),
)

_KEY = f"{PREFIX}{PATCH.id}/0"

track_draws(PATCH)
keep_marks(PATCH, lambda step: False, SeedsMark)


@PATCH.wraps(MODULE, "IterableDataset.state_dict", inside=(PATCH.id,), outside=KEEP_STATES)
def save_seeds(upstream: Upstream, self: Any) -> Any:
    state, mark = upstream(self), seeds_of(self)
    return state | {_KEY: mark} if mark else state


@PATCH.wraps(MODULE, "IterableDataset.load_state_dict", inside=(PATCH.id,))
def load_seeds(upstream: Upstream, self: Any, state_dict: State) -> Any:
    take_seeds(self, (state_dict or {}).get(_KEY))
    return upstream(self, state_dict)


@PATCH.wraps(STATEFUL_LOADERS, "StatefulDataLoader.load_state_dict")
def load_seeds_for_later_workers(upstream: Upstream, self: Any, state_dict: State) -> Any:
    """Only the first pass's workers are given the state, and the next epoch needs the seeds too."""
    if streams_in(self.dataset) == [self.dataset]:
        for state in stream_states_in(state_dict)[:1]:
            take_seeds(self.dataset, saved_marks(state).get(_KEY))
    return upstream(self, state_dict)


@PATCH.reproducer
def resume_without_a_seed() -> Seen:
    import itertools

    from shimkit._rigs.streams import ROWS, numbers, shimkit_warnings, source

    first, resumed = (source(ROWS).shuffle(buffer_size=1) for _ in range(2))
    whole = numbers(first)
    numbers(itertools.islice(first, 5))
    resumed.load_state_dict(first.state_dict())
    with shimkit_warnings():
        last = numbers(resumed)[-10:]
    return Seen(last != whole[-10:], f"ends with rows {last[-3:]}, where {whole[-3:]} were due")
