from typing import Any

from shimkit._streams.pipeline import CONCATENATION, is_a, steps
from shimkit._streams.read_ahead import count_rows, may_read_ahead, owning_patch
from shimkit.patching import Patch, Seen, Window

PATCH = Patch(
    "datasets-mixed-source-resume",
    topic="resume",
    symptom="Resuming a concatenation of Arrow and generator data drops the rest of the current "
    "table, on each worker or rank whose share is all Arrow.",
    cause="Whether to cut tables into rows is decided for the whole pipeline, before sharding. The "
    "formatter of such a share then reads a table ahead, which the state counts as done.",
    cure="Saves the position before that table, and how many of its rows were used.",
    window=Window("4.8.3"),
    needs=("torch", "torchdata"),
)


def _is_left_reading_ahead(formatter: Any) -> bool:
    is_concatenated = any(is_a(node, CONCATENATION) for node in steps(formatter))
    return is_concatenated and may_read_ahead(formatter)


def _may_mark(node: Any) -> bool:
    """The topmost formatter is added only as a pass starts, so a mixed source is sign enough."""
    if is_a(node, CONCATENATION):
        return not node.iter_arrow and any(each.iter_arrow for each in steps(node))
    return is_a(node, "MappedExamplesIterable") and _is_left_reading_ahead(node.ex_iterable)


count_rows(
    PATCH,
    # Where the map or filter patch applies, it owns the formatter under its step.
    is_ours=lambda formatter: not owning_patch(formatter) and _is_left_reading_ahead(formatter),
    may_mark=_may_mark,
)


@PATCH.reproducer
def resume_a_worker_with_only_tables() -> Seen:
    import datasets

    from shimkit._rigs.streams import ROWS, loader, resume, source

    def build() -> Any:
        rows = [{"i": ROWS + row, "g": 0} for row in range(4)]
        generated = datasets.IterableDataset.from_generator(lambda: iter(rows))
        mixed = datasets.concatenate_datasets([generated, source(3)])
        return loader(mixed.select_columns("i"), workers=2)

    return resume(build, cuts=[4])
