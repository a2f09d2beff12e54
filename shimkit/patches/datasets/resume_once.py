import itertools
from collections.abc import Callable, Iterator
from typing import Any

from shimkit._streams.pipeline import MODULE, TRACKER, State, since_oldest
from shimkit._streams.side_table import SideTable
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-resume-once",
    topic="resume",
    symptom="After a resume, every later pass skips the same rows, unless set_epoch() is called.",
    cause="The loaded state is kept, and applied to each pass of its epoch.",
    cure="Forgets the state once a pass has started from it.",
    window=since_oldest(),
    upstream=f"{TRACKER}/issues/7447",
    opt_in=True,
    group="exact-resume",
)


class _Offer:
    state: State | None = None  # The loaded state, once an iterator has been made from it.


_offers = SideTable(_Offer)


@PATCH.wraps(MODULE, "IterableDataset.__iter__")
@PATCH.wraps(MODULE, "IterableDataset.iter")
def use_state_once(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    state = self._starting_state_dict
    offer = _offers[self]
    was_offered, offer.state = state is not None and offer.state is state, state
    return _pass(self, lambda: upstream(self, *args, **kwargs), was_offered)


def _pass(dataset: Any, start: Callable[[], Iterator[Any]], was_offered: bool) -> Iterator[Any]:
    rows = start()
    first = list(itertools.islice(rows, 1))
    state = dataset._starting_state_dict
    if state and state["epoch"] <= dataset.epoch:
        dataset._starting_state_dict = None
        # A loader resumed at the end of a pass drops its first iterator unread, and means this one
        # as the next pass.
        if was_offered and not first:
            rows = start()
    yield from first
    yield from rows


@PATCH.reproducer
def read_a_second_pass() -> Seen:
    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.streams import ROWS, numbers, source

    stream, resumed = source(), source()
    before = numbers(itertools.islice(stream, 5))
    resumed.load_state_dict(stream.state_dict())
    rest, second = numbers(resumed), numbers(resumed)
    text = f"the pass after the resumed one has {len(second)} of {ROWS} rows"
    return judge(second, healthy=before + rest, faulty=second == rest, text=text)
