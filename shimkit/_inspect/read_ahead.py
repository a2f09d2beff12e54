"""Works out from a `datasets` state how many rows had been read, and not yet handed on.

A shuffle leaves no trace in upstream's state. But many steps count their rows, and where a step has
had fewer than its input has given, the rest was in a buffer. A resume skips those.
"""

from typing import Any, NamedTuple

from shimkit._streams.marks import State

_COUNTING_STEPS = ("MappedExamplesIterable", "FilteredExamplesIterable")
_TABLES = "RebatchedArrowExamplesIterable"


class ReadAhead(NamedTuple):
    rows: int  # At least.
    is_all: bool  # False if the counters leave room for a buffer that they do not show.


class _Output(NamedTuple):
    """What a resume takes a step to have given."""

    rows: int | None
    is_exact: bool  # Or else the step may change the number of rows, and these went into it.
    below: ReadAhead = ReadAhead(0, is_all=True)


_UNKNOWN = _Output(None, is_exact=False, below=ReadAhead(0, is_all=False))


def read_ahead(streams: list[State], delivered: int | None) -> ReadAhead:
    """Judge the workers' copies of a stream. `delivered` counts the rows that their loader took."""
    tops = [each["examples_iterable"] for each in streams]
    outputs = list(map(_output_of, tops))
    if delivered is not None:
        return _gap(_together(outputs), delivered)
    gaps = [_gap_at_the_top(top, output) for top, output in zip(tops, outputs, strict=True)]
    return ReadAhead(sum(each.rows for each in gaps), all(each.is_all for each in gaps))


def _gap_at_the_top(top: State, output: _Output) -> ReadAhead:
    given = top.get("batch_idx") if top.get("type") == _TABLES else None
    # Under `iter(batch_size)` it counts batches, which would look like a gap.
    is_counted = isinstance(given, int) and not _is_source(top["examples_iterable"])
    if is_counted and given and output.rows and output.rows < 2 * given:
        return _gap(output, given)
    return output.below._replace(is_all=False)


def _gap(output: _Output, taken: int) -> ReadAhead:
    if output.rows == taken:
        return output.below
    is_ahead = output.is_exact and output.rows is not None and output.rows > taken
    return ReadAhead(output.below.rows + ((output.rows or 0) - taken) * is_ahead, is_all=False)


def _together(outputs: list[_Output]) -> _Output:
    counts = [each.rows for each in outputs if each.rows is not None]
    below = [each.below for each in outputs]
    return _Output(
        sum(counts) if len(counts) == len(outputs) else None,
        all(each.is_exact for each in outputs),
        ReadAhead(sum(each.rows for each in below), all(each.is_all for each in below)),
    )


def _is_source(step: Any) -> bool:
    return isinstance(step, dict) and "shard_example_idx" in step


def _output_of(step: State | None) -> _Output:
    if step is None:  # A snapshot from before the first row.
        return _Output(0, is_exact=True)
    try:
        return _counted_output_of(step)
    except (LookupError, TypeError):  # A step of the user's own, or a counter that is no `int`.
        return _UNKNOWN


def _counted_output_of(step: State) -> _Output:
    kind = step.get("type")
    if _is_source(step):
        return _UNKNOWN if step["shard_idx"] else _Output(int(step["shard_example_idx"]), True)
    if kind == _TABLES:
        if _is_source(step["examples_iterable"]):
            return _tables_of_a_source(step)
        earlier = _output_of(step["previous_state"])
        if earlier.rows is None:
            return earlier
        rows = earlier.rows + int(step["num_chunks_since_previous_state"])
        # At the end of the input, a buffer gives out rows and takes in none.
        return earlier._replace(rows=min(rows, _output_of(step["examples_iterable"]).rows or rows))
    if kind in _COUNTING_STEPS:
        taken = int(step["previous_state_example_idx"])
        gap = _gap(_output_of(step["previous_state"] or step["examples_iterable"]), taken)
        return _Output(taken + step["num_examples_since_previous_state"], False, gap)
    if kind == "CyclingMultiSourcesExamplesIterable":
        return _together(list(map(_output_of, step["previous_states"])))
    return _UNKNOWN


def _tables_of_a_source(step: State) -> _Output:
    """If the step makes batches, the count is too low, which can hide a gap but not invent one."""
    given = int(step["batch_idx"])
    if not step["examples_iterable"]["type"].startswith("ShuffledDataSources"):
        return _Output(given, is_exact=True)
    # In older releases, a shuffle's buffer may lie between the two.
    if (earlier := _output_of(step["previous_state"]).rows) is None:
        return _Output(given, is_exact=True, below=_UNKNOWN.below)
    return _Output(max(given, earlier + step["num_chunks_since_previous_state"]), is_exact=True)
