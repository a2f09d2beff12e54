"""Finds the places in a `datasets` stream where its rows are not yet packed, mixed or changed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from shimkit._streams.pipeline import inputs, is_a, shallow_copy, steps
from shimkit._streams.readers import streams_in
from shimkit._streams.steps import is_skip_or_take
from shimkit._verify import kinds

_MIX = "CyclingMultiSourcesExamplesIterable"


class Tap(NamedTuple):
    """A place that is the same in each build, whatever a split adds to the pipeline."""

    stream: int  # Among those that the dataset is, or holds.
    step: int | None = None  # Among those that map or mix. None is the stream as a whole.
    input: int | None = None  # None is the step's output.


class Step(NamedTuple):
    name: str
    output: Tap
    inputs: list[Tap]
    is_mix: bool
    stops_early: bool  # With the first input that runs out.


def streams_of(built: Any) -> list[Any]:
    loader = kinds.inner_loader(built)
    dataset = built if loader is None else loader.dataset
    held = (each for each in kinds.parts_of(dataset) if kinds.is_from_datasets(each))
    return streams_in(dataset) or [stream for each in held for stream in streams_in(each)]


def wrapper_of(built: Any) -> str:
    """Name the user's class that reads the streams, if there is one."""
    loader = kinds.inner_loader(built)
    dataset = built if loader is None else loader.dataset
    return "" if kinds.is_from_datasets(dataset) else type(dataset).__name__


def has_cuts(built: Any) -> bool:
    nodes = (step for stream in streams_of(built) for step in steps(stream._ex_iterable))
    return any(map(is_skip_or_take, nodes))


def open_tap(built: Any, tap: Tap) -> Any:
    """Return a stream that ends at `tap`, and is split between ranks and workers as the whole."""
    stream = streams_of(built)[tap.stream]
    if tap.step is None:
        return stream
    step = _changing_steps(stream)[tap.step]
    last = step if tap.input is None else inputs(step)[tap.input]
    return shallow_copy(stream, _ex_iterable=last, _formatting=None, _info=type(stream.info)())


def layers_of(built: Any) -> Iterator[tuple[list[Step], list[Tap]]]:
    """Yield the steps that map or mix, from the last ones down, with the inputs that end above."""
    streams = streams_of(built)
    ends = [(Tap(index), stream._ex_iterable) for index, stream in enumerate(streams)]
    while any(_next_step(node) for _, node in ends):
        layer, untouched, below = [], [], []
        for tap, node in ends:
            if (step := _next_step(node)) is None:
                untouched.append(tap)
                below.append((tap, node))
                continue
            found = enumerate(_changing_steps(streams[tap.stream]))
            output = Tap(tap.stream, next(index for index, each in found if each is step))
            taps = [output._replace(input=index) for index in range(len(inputs(step)))]
            stops_early = getattr(step, "stopping_strategy", "") == "first_exhausted"
            layer.append(Step(_name_of(step), output, taps, is_a(step, _MIX), stops_early))
            below += zip(taps, inputs(step), strict=True)
        yield layer, untouched
        ends = below


def _changes_rows(step: Any) -> bool:
    # A shuffle interleaves its input's shards, and how many there are depends on the split.
    is_shuffles = "without_replacement" in getattr(step, "stopping_strategy", "")
    has_branches = hasattr(step, "ex_iterables") and not is_shuffles
    return has_branches or is_a(step, "MappedExamplesIterable")


def _changing_steps(stream: Any) -> list[Any]:
    return list(filter(_changes_rows, steps(stream._ex_iterable)))


def _next_step(node: Any) -> Any:
    while not _changes_rows(node):
        if len(below := inputs(node)) != 1:
            return None
        node = below[0]
    return node


def _name_of(step: Any) -> str:
    if hasattr(step, "ex_iterables"):
        return "interleave_datasets()" if is_a(step, _MIX) else "concatenate_datasets()"
    is_filter = is_a(step, "FilteredExamplesIterable")
    function = getattr(step, "mask_function", step.function)
    name = getattr(getattr(function, "func", function), "__name__", "")
    return f"{'filter' if is_filter else 'map'}({name * name.isidentifier()})"
