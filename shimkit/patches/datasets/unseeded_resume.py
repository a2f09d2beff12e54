from typing import Any, TypedDict

from shimkit._streams.checkpoint import KEEP_STATES, keep_marks, saved_marks
from shimkit._streams.job import this_rank
from shimkit._streams.marks import PREFIX
from shimkit._streams.pipeline import MODULE, State, since_oldest
from shimkit._streams.readers import STATEFUL_LOADERS, stream_states_in, streams_in
from shimkit._streams.side_table import SideTable
from shimkit._streams.unseeded import (
    Draw,
    draws_in,
    follow_new_seeds,
    is_private,
    is_shared,
    set_seed,
    track_draws,
)
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-unseeded-resume",
    topic="resume",
    symptom="A shuffle without a seed resumes in another order of the shards, so it repeats some "
    "rows and loses others.",
    cause="The state holds a position in an order, and not the seed of that order.",
    cure="Saves the seed that was drawn, and builds the shuffle again with it on loading.",
    window=since_oldest(),
)

_KEY = f"{PREFIX}{PATCH.id}/0"
# Finding them takes a walk over what may be 10,000 shards, and a worker saves after every batch.
_draws_of: SideTable[list[list[Draw]]] = SideTable(list)


class SeedsMark(TypedDict):
    seeds: list[str]  # Not numbers, which in a state count as a position.
    rank: str  # Whose seeds these are, or nothing if they are those of all ranks.


track_draws(PATCH)
keep_marks(PATCH, lambda step: False, SeedsMark)


@PATCH.wraps(MODULE, "IterableDataset.state_dict", inside=(PATCH.id,), outside=KEEP_STATES)
def save_seeds(upstream: Upstream, self: Any) -> Any:
    state, known = upstream(self), _draws_of[self._ex_iterable]
    if not known:
        known.append(list(draws_in(self._ex_iterable)))
    if not (draws := known[0]):
        return state
    rank = "" if self._distributed or any(map(is_shared, draws)) else str(this_rank())
    return state | {_KEY: SeedsMark(seeds=[str(draw["seed"]) for draw in draws], rank=rank)}


@PATCH.wraps(MODULE, "IterableDataset.load_state_dict", inside=(PATCH.id,))
def load_seeds(upstream: Upstream, self: Any, state_dict: State) -> Any:
    _take_seeds(self, (state_dict or {}).get(_KEY))
    return upstream(self, state_dict)


@PATCH.wraps(STATEFUL_LOADERS, "StatefulDataLoader.load_state_dict")
def load_seeds_for_later_workers(upstream: Upstream, self: Any, state_dict: State) -> Any:
    """Only the first pass's workers are given the state, and the next epoch needs the seeds too."""
    if streams_in(self.dataset) == [self.dataset]:
        for state in stream_states_in(state_dict)[:1]:
            _take_seeds(self.dataset, saved_marks(state).get(_KEY))
    return upstream(self, state_dict)


def _take_seeds(dataset: Any, mark: Any) -> None:
    draws = list(draws_in(dataset._ex_iterable)) if mark else []
    if not draws or len(draws) != len(mark["seeds"]):
        return
    # Ranks that each read an order of their own may all load rank 0's state, and must stay apart.
    if mark["rank"] not in ("", str(this_rank())) and any(map(is_private, draws)):
        return
    for draw, seed in zip(draws, mark["seeds"], strict=True):
        set_seed(draw, int(seed), for_all_ranks=not mark["rank"])
    follow_new_seeds(dataset)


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
