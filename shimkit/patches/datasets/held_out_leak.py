import contextlib
from typing import Any, NamedTuple
from weakref import ref

from shimkit._streams.held_out import Cut, Selections, disagree, selections
from shimkit._streams.pipeline import MODULE, TRACKER, State, is_a, since_oldest, steps
from shimkit._streams.readers import Reading, before_reading
from shimkit._streams.steps import SKIP, TAKE, is_skip_or_take
from shimkit.patching import Patch, Seen, Upstream, warn_once

PATCH = Patch(
    "datasets-held-out-leak",
    topic="rows",
    symptom="With base.take(n) for validation and base.skip(n) for training, held-out rows are "
    "trained on.",
    cause="Each counts the first n rows of what it is given, and that changes with the epoch's "
    "shuffle, and with the sharing out between workers, ranks and the parts of a concatenation.",
    cure="Warns once the two count different rows, and says how to split safely.",
    window=since_oldest(),
    warns_only=True,
    upstream=f"{TRACKER}/issues/5435",
)

_MOST_CUTS = 1000  # A job may call take() on new streams for ever.


class _Pass(NamedTuple):
    selections: Selections
    reading: Reading  # Without its dataset.
    state: State


class _Split:
    """The `take(n)` and the `skip(n)` of one stream, each with its latest pass, by step class."""

    def __init__(self, base: Any) -> None:
        self.base = ref(base)
        self.passes: dict[str, _Pass | None] = {}

    @property
    def is_complete(self) -> bool:
        return len(self.passes) == 2


_splits: dict[Cut, _Split] = {}


@PATCH.wraps(MODULE, "IterableDataset.skip")
@PATCH.wraps(MODULE, "IterableDataset.take")
def note_cut(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = upstream(self, *args, **kwargs)
    with contextlib.suppress(Exception):  # A source of the user's own may hold anything.
        cut = Cut.of(result._ex_iterable)
        split = _splits.pop(cut, None)
        if split is None or (split.is_complete and split.base() is not self):
            split = _Split(self)
        split.passes[type(result._ex_iterable).__name__] = None
        _splits[cut] = split
        if len(_splits) > _MOST_CUTS:
            del _splits[next(iter(_splits))]
    return result


def warn_of_leak(reading: Reading) -> None:
    leaks: list[tuple[Cut, str]] = []
    with contextlib.suppress(Exception):
        leaks = _leaks(reading)
    for cut, reason in leaks:
        warn_once(
            f"Up to {cut.n} of the rows held out by take({cut.n}) are also delivered by "
            f"skip({cut.n}) of the same stream, because {reason}. Hold the rows out by content: "
            f"validation = list(base.take({cut.n})); ids = {{row['id'] for row in validation}}; "
            "train = base.filter(lambda row: row['id'] not in ids)",
            key=f"{PATCH.id} {cut.n}",
        )


def _leaks(reading: Reading) -> list[tuple[Cut, str]]:
    splits = {cut: split for cut, split in _splits.items() if split.is_complete and cut.n > 0}
    pipeline = steps(reading.dataset._ex_iterable) if splits else ()
    found = [(step, Cut.of(step)) for step in pipeline if is_skip_or_take(step)]
    leaks = []
    for cut, split in splits.items() if found else ():
        for side in (SKIP, TAKE):
            ours = [step for step, its in found if is_a(step, side) and cut.is_or_has(its)]
            if ours and (reason := _reason(reading, split, side, ours)):
                leaks.append((cut, reason))
    return leaks


def _reason(reading: Reading, split: _Split, side: str, cut_steps: list[Any]) -> str:
    dataset, workers = reading.dataset, reading.workers
    selected = selections(dataset, cut_steps, epoch=dataset.epoch, workers=workers)
    this = _Pass(selected, reading._replace(dataset=None), getattr(dataset, "_state_dict", {}))
    earlier, other = split.passes[side], split.passes[TAKE if side == SKIP else SKIP]
    if reading.by_loader or not (earlier and earlier.reading.by_loader):
        split.passes[side] = this
    if dataset.epoch and disagree(
        selected, selections(dataset, cut_steps, epoch=0, workers=workers)
    ):
        return f"set_epoch({dataset.epoch}) changes which rows come first"
    if other is None or not disagree(selected, other.selections):
        return ""
    if workers == other.reading.workers:
        return "they are shared out or shuffled differently, and each share counts its own rows"
    # A look at the first row, outside any loader, does not say how the stream will be read.
    is_a_look = not other.reading.by_loader and not _has_taken_most(other)
    if is_a_look or (side == SKIP and not reading.by_loader):
        return ""
    return (
        f"they are read with {other.reading.workers} and with {workers} DataLoader workers, each "
        "of which counts its own rows"
    )


def _has_taken_most(direct: _Pass) -> bool:
    return 2 * _most_taken(direct.state) > max(each.n for each in direct.selections.values())


def _most_taken(state: Any) -> int:
    if not isinstance(state, dict):
        return max(map(_most_taken, state), default=0) if isinstance(state, list) else 0
    return int(state.get("taken") or state.get("num_taken") or _most_taken(list(state.values())))


before_reading(PATCH, warn_of_leak)


@PATCH.reproducer
def train_on_a_second_epoch() -> Seen:
    from shimkit._rigs.shares import was_warned
    from shimkit._rigs.streams import numbers, shimkit_warnings, source

    with shimkit_warnings() as warned:
        base = source().shuffle(seed=3)
        validation, train = base.take(10), base.skip(10)
        held_out = set(numbers(validation))
        train.set_epoch(1)
        leaked = held_out.intersection(numbers(train))
    return was_warned(
        warned, f"{len(leaked)} of 10 held-out rows are trained on", is_harmed=bool(leaked)
    )
