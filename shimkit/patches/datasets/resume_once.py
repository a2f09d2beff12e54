import itertools
from collections.abc import Callable, Iterator
from typing import Any

from shimkit._streams.pipeline import MODULE, TRACKER, State, at_start, since_oldest, worker_info
from shimkit._streams.used_states import forget, forget_all, offers
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-resume-once",
    topic="resume",
    symptom="After a resume, every later pass skips the same rows, unless set_epoch() is called.",
    cause="The loaded state is kept, and applied to each pass of its epoch.",
    cure="Forgets the state once a pass from it has been read to its end. A peek leaves it, and "
    "set_epoch() with the state's own epoch brings it back. Logs the resume, unless a loader or "
    "trainer has.",
    window=since_oldest(),
    upstream=f"{TRACKER}/issues/7447",
)


@PATCH.wraps(MODULE, "IterableDataset.__iter__")
@PATCH.wraps(MODULE, "IterableDataset.iter")
def use_state_once(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    state = self._starting_state_dict
    if not state:
        return upstream(self, *args, **kwargs)
    offer = offers[self]
    was_offered, offer.state = offer.state is state, state
    return _pass(self, lambda: upstream(self, *args, **kwargs), was_offered)


def _pass(dataset: Any, start: Callable[[], Iterator[Any]], was_offered: bool) -> Iterator[Any]:
    state, rows = dataset._starting_state_dict, start()
    applies = state and state["epoch"] == dataset.epoch
    is_unread = applies and at_start(state["examples_iterable"])  # Reading may change the state.
    first = list(itertools.islice(rows, 1))
    # A job may rewind a stream by loading its very first state.
    if applies and (state["epoch"] or not is_unread) and not worker_info():
        _report("at the start of" if is_unread else "in" if first else "after the end of", state)
    yield from first
    yield from rows
    # A loader resumed at the end of a pass drops its first iterator unread, and means this one as
    # the next pass.
    if forget(dataset, state) and was_offered and not first:
        yield from start()


def _report(place: str, state: State) -> None:
    """Speak for a stream that no loader or trainer resumes. Its state does not count its rows."""
    from shimkit._loaders.messages import Report

    if not Report.has_any_begun:
        Report(f"{place} epoch {state['epoch']}").say(PATCH.id, "from a stream's saved state")


@PATCH.wraps(MODULE, "IterableDataset.set_epoch")
def go_back_to_the_state(upstream: Upstream, self: Any, epoch: int) -> Any:
    """The pass before was not that epoch, then. It may have counted the rows that are left."""
    offer = offers[self]
    state, offer.used = offer.used, None
    if state and state["epoch"] == epoch and not self._starting_state_dict:
        self._starting_state_dict, offer.state = state, None
    return upstream(self, epoch)


@PATCH.wraps("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter._next_data")
def forget_what_a_worker_used(upstream: Upstream, self: Any) -> Any:
    """A plain loader's worker forgets the state only in its own copy of the stream."""
    try:
        return upstream(self)
    except StopIteration:
        forget_all(self._dataset)
        raise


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
