from typing import Any

from shimkit._streams.pipeline import MODULE, is_a, is_in_a_worker
from shimkit._streams.steps import PREPARE, steps
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "datasets-mixed-source-rows",
    topic="rows",
    symptom="Under with_format(), a concatenation of Arrow and generator data gives only the first "
    "row of each table, in a DataLoader worker whose share is all Arrow.",
    cause="Whether to cut tables into rows is decided before the workers get their shares. Such a "
    "worker then formats each table as if it were one row.",
    cure="Has the worker read rows from the formatter, as the whole pipeline would.",
    window=Window("4.8.3"),
    needs=("torch", "torchdata"),
)


@PATCH.wraps(MODULE, PREPARE)
def keep_reading_rows(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    pipeline = upstream(self, *args, **kwargs)
    if not (is_in_a_worker() and self._formatting and is_a(pipeline, "FormattedExamplesIterable")):
        return pipeline
    if not pipeline.iter_arrow and any(step.iter_arrow for step in steps(pipeline)):
        pipeline.force_convert_to_python = True  # This step is the pass's own, and shares keep it.
    return pipeline


@PATCH.reproducer
def format_a_mixed_stream_in_two_workers() -> Seen:
    import datasets

    from shimkit._rigs.shares import count_rows
    from shimkit._rigs.streams import ROWS, loader, numbers, source

    rows = [{"i": ROWS + row, "g": 0} for row in range(4)]
    generated = datasets.IterableDataset.from_generator(lambda: iter(rows))
    mixed = datasets.concatenate_datasets([source(), generated]).with_format("torch")
    return count_rows([numbers(loader(mixed, workers=2))], ROWS + len(rows))
