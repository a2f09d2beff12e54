from collections.abc import Callable
from typing import Any

from shimkit._streams.mended_pass import Pass, track_passes
from shimkit._streams.pipeline import inputs, is_a, steps, worker_info
from shimkit.patching import Patch, Seen, Window, warn_once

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


def keep_reading_rows(make_pipeline: Callable[[], Any], this_pass: Pass) -> Any:
    pipeline, worker = make_pipeline(), worker_info()
    if not (worker and this_pass.dataset._formatting and _is_mixed(pipeline)):
        return pipeline
    if worker.id >= pipeline.num_shards:
        return pipeline
    share = pipeline.shard_data_sources(worker.num_workers, worker.id, contiguous=False)
    if share.iter_arrow:
        pipeline.force_convert_to_python = True  # This formatter is the pass's own. Shares keep it.
        if this_pass.resumes_faulty_stream(PATCH) and not _has_tables_of_one_row(share):
            warn_once(
                f"This checkpoint was saved from a stream with the fault that {PATCH.id} mends: "
                f"{PATCH.symptom} The mended stream goes on after the last table that was begun, "
                "so the other rows of the tables up to there are missed in this epoch."
            )
        this_pass.note_mended(PATCH)
    return pipeline


def _is_mixed(step: Any) -> bool:
    # The input of a user's own step may be anything.
    return not step.iter_arrow and any(getattr(each, "iter_arrow", None) for each in steps(step))


def _has_tables_of_one_row(step: Any) -> bool:
    """Such a share lost nothing. A shuffle makes one, before 5.1.0."""
    if is_a(step, "RebatchedArrowExamplesIterable"):
        return bool(step.batch_size == 1)
    return bool(inputs(step)) and all(map(_has_tables_of_one_row, inputs(step)))


def _may_be_mended(step: Any) -> bool:
    return hasattr(step, "ex_iterables") and bool(worker_info()) and _is_mixed(step)


track_passes(PATCH, _may_be_mended, keep_reading_rows)


@PATCH.reproducer
def format_a_mixed_stream_in_two_workers() -> Seen:
    import datasets

    from shimkit._rigs.shares import count_rows
    from shimkit._rigs.streams import ROWS, loader, numbers, source

    rows = [{"i": ROWS + row, "g": 0} for row in range(4)]
    generated = datasets.IterableDataset.from_generator(lambda: iter(rows))
    mixed = datasets.concatenate_datasets([source(), generated]).with_format("torch")
    return count_rows([numbers(loader(mixed, workers=2))], ROWS + len(rows))
