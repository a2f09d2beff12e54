"""Keeps a position in a faulty stream from being used in the mended one, whose rows differ.

A pass that a patch has changed says so in its state, with a mark. A state without that mark was
saved from the faulty stream, so the pass that resumes from it is left as it was, with a warning.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any
from weakref import ref

from shimkit._core.patch import Patch, Upstream
from shimkit._core.settings import warn_once
from shimkit._streams.checkpoint import keep_marks
from shimkit._streams.marks import PREFIX
from shimkit._streams.pipeline import MODULE, State, at_start, flatten, worker_info
from shimkit._streams.steps import PREPARE


class Pass:
    """One reading of a dataset, from its start or from the state that was loaded."""

    def __init__(self, dataset: Any) -> None:
        key = id(dataset)
        self._dataset = ref(dataset, lambda _: _newest.pop(key, None))
        _newest[key] = self
        self.worker: Any = None  # torch's record of the worker, if it will take only its share.
        loaded = dataset._starting_state_dict
        self.loaded: State = loaded if loaded and loaded["epoch"] == dataset.epoch else {}
        self._mended_by = {patch for patch in _patches if _mark_key(patch) in self.loaded}

    @property
    def dataset(self) -> Any:
        return self._dataset()

    def resumes_faulty_stream(self, patch: Patch) -> bool:
        return not at_start(self.loaded) and _mark_key(patch) not in self.loaded

    def may_mend(self, patch: Patch) -> bool:
        """Ask, at the point where `patch` would change the rows, whether it may."""
        if self.resumes_faulty_stream(patch):
            warn_once(
                f"This checkpoint was saved from a stream with the fault that {patch.id} mends: "
                f"{patch.symptom} Its position would mean other rows in the mended stream, so the "
                "stream goes on from it as it was, fault included, until this epoch ends. To "
                "have the mended stream now, start the data over: do not load the dataset's state."
            )
            return False
        if self.loaded and at_start(self.loaded):
            self.start_over()  # It holds no position, but may have the faulty stream's layout.
        self.note_mended(patch)
        return True

    def start_over(self) -> None:
        self.dataset._starting_state_dict, self.loaded = None, {}

    def note_mended(self, patch: Patch) -> None:
        self._mended_by.add(patch)

    def write_marks(self) -> None:
        for patch in self._mended_by:
            mark_state(self.dataset, patch)


_patches: list[Patch] = []
_starting: ContextVar[Pass | None] = ContextVar("starting_pass", default=None)
_newest: dict[int, Pass] = {}  # By the dataset's id, as a subclass need not be hashable.


def mark_state(dataset: Any, patch: Patch) -> None:
    """Mark the dataset's present state. The marks of a starting pass are written for it."""
    dataset._state_dict[_mark_key(patch)] = {"stream": "mended"}


def starting_pass() -> Pass | None:
    """Return the pass whose pipeline is being shared out, or None while a dataset is built."""
    return _starting.get()


def pass_of(step: Any) -> tuple[Pass | None, State]:
    """Return a running step's pass, and its part of the loaded state. A search, so not for rows."""
    for newest in list(_newest.values()):
        for live, loaded in _side_by_side(
            getattr(newest.dataset, "_state_dict", {}), newest.loaded
        ):
            if live is step._state_dict:
                return newest, loaded
    return None, {}


def _side_by_side(live: State, loaded: State) -> Iterator[tuple[State, State]]:
    yield live, loaded
    loaded_inputs = iter(_input_states(loaded))
    for live_input in _input_states(live):
        yield from _side_by_side(live_input, next(loaded_inputs, {}))


def _input_states(state: State) -> list[State]:
    single = state.get("examples_iterable")
    return [single] if single else state.get("ex_iterables", [])


def track_passes(
    patch: Patch,
    may_mark: Callable[[Any], bool],
    prepare: Callable[..., Any] | None = None,
    outside: tuple[str, ...] = (),
) -> None:
    """Declare the wrappers that give each pass a `Pass`, and have checkpoints keep its marks.

    `may_mark` picks the steps that `patch` may act on. `prepare(upstream, pass)` is the patch's own
    wrapper around the making of a pass's pipeline, which runs `outside` those of the patches named.
    """
    _patches.append(patch)
    keep_marks(patch, may_mark)
    patch.wraps(MODULE, "IterableDataset._iter_pytorch")(_start_in_worker)

    # The first hides the loaded state for a while. The second may discard it, for all patches.
    @patch.wraps(
        MODULE,
        PREPARE,
        outside=("datasets-worker-resume", *outside),
        inside=("datasets-skip-after-split",),
    )
    def start(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
        def make_pipeline() -> Any:
            return upstream(self, *args, **kwargs)

        with _start_of_pass(self) as this_pass:
            return prepare(make_pipeline, this_pass) if prepare else make_pipeline()


def _start_in_worker(upstream: Upstream, self: Any) -> Any:
    def row_chunks() -> Iterator[Iterable[Any]]:
        # A worker takes its share of the pipeline on the way to its first row.
        with _start_of_pass(self) as this_pass:
            this_pass.worker = worker_info()
            rows = upstream(self)
            first = list(itertools.islice(rows, 1))
        yield first
        yield rows

    return flatten(row_chunks())


@contextlib.contextmanager
def _start_of_pass(dataset: Any) -> Iterator[Pass]:
    this_pass = _starting.get()
    if this_pass is None or this_pass.dataset is not dataset:
        this_pass = Pass(dataset)
    token = _starting.set(this_pass)
    try:
        yield this_pass
    finally:
        _starting.reset(token)
    this_pass.write_marks()


def _mark_key(patch: Patch) -> str:
    return f"{PREFIX}{patch.id}/0"
