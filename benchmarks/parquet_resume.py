"""CPU seconds to the first row: a cold start, a resume at 95% of an epoch, and a replay to there.

The data is four Parquet files of 100,000 rows of 1 kB. MosaicML's `streaming` reads the same rows
in its own format, if it is installed. Arguments: the buffer sizes.
"""

import importlib.util
import itertools
import statistics
import sys
import tempfile
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import tokenizers

import shimkit  # noqa: F401
from measure import cpu_time

FILES, ROWS_PER_FILE, ROWS_PER_GROUP = 4, 100_000, 1000
POSITION = FILES * ROWS_PER_FILE * 95 // 100
WORDS = [f"w{number:04}" for number in range(5000)]
WORDS_PER_ROW = 167
LONG_ENOUGH = 10  # A cold start of so many seconds is timed once, and any other three times.

TOKENIZER = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
TOKENIZER.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()

Build = Callable[[], Any]


def tokenize(row: dict[str, Any]) -> dict[str, Any]:
    return {"input_ids": TOKENIZER.encode(row["text"]).ids}


def write_files(folder: Path) -> list[str]:
    paths = [str(folder / f"{index}.parquet") for index in range(FILES)]
    for index, path in enumerate(paths):
        draws = np.random.default_rng(index).integers(0, len(WORDS), (ROWS_PER_FILE, WORDS_PER_ROW))
        texts = [" ".join(map(WORDS.__getitem__, row.tolist())) for row in draws]
        numbers = range(index * ROWS_PER_FILE, (index + 1) * ROWS_PER_FILE)
        table = pyarrow.table({"i": numbers, "text": texts})
        pyarrow.parquet.write_table(table, path, row_group_size=ROWS_PER_GROUP)
    return paths


def first_row(build: Build, state: Any = None) -> tuple[float, int]:
    """Return the time, and the row's number. Closing the stream is not timed."""
    stream, held = build(), []

    def start() -> None:
        if state:
            stream.load_state_dict(state)
        held.append(rows := iter(stream))
        held.append(next(rows))

    return cpu_time(start), held[1]["i"]


def cold_resume_replay(build: Build) -> tuple[float, float, float]:
    stream = build()
    rows = iter(stream)
    replay = cpu_time(lambda: next(itertools.islice(rows, POSITION, POSITION), None))
    state, due = stream.state_dict(), next(rows)["i"]
    rounds = [(first_row(build), first_row(build, state))]
    if rounds[0][0][0] < LONG_ENOUGH:
        rounds += [(first_row(build), first_row(build, state)) for _ in range(2)]
    if any(number != due for _, (_, number) in rounds):
        raise RuntimeError("the resume began with the wrong row")
    cold, resume = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
    return cold, resume, replay


def mosaic_resumes(paths: list[str], folder: Path) -> Callable[[int], float] | None:
    """Convert the files, and return what times a resume for a size of the shuffle's blocks."""
    if importlib.util.find_spec("streaming") is None:
        return None
    sys.modules["streaming.vision"] = types.ModuleType("vision")  # It alone needs torchvision.
    import streaming

    warnings.filterwarnings("ignore", "Shuffle block size")
    with streaming.MDSWriter(out=str(folder), columns={"i": "int", "text": "str"}) as writer:
        for path in paths:
            for row in pyarrow.parquet.read_table(path).to_pylist():
                writer.write(row)

    def resume(block: int) -> float:
        options = {"shuffle": True, "shuffle_block_size": block} if block else {}
        stream = streaming.StreamingDataset(local=str(folder), batch_size=1, **options)
        return first_row(lambda: stream, stream.state_dict(POSITION, from_beginning=True))[0]

    return lambda block: statistics.median(resume(block) for _ in range(3))


def main(sizes: list[int], folder: Path) -> None:
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    paths = write_files(folder)
    mosaic = mosaic_resumes(paths, folder / "mds")

    def report(name: str, size: int, *, tokenized: bool = False) -> None:
        def build() -> Any:
            stream = datasets.load_dataset("parquet", data_files=paths, streaming=True)["train"]
            stream = stream.map(tokenize) if tokenized else stream
            return stream.shuffle(seed=0, buffer_size=size) if size else stream

        cold, resume, replay = cold_resume_replay(build)
        theirs = f"{mosaic(size):.3f}" if mosaic and not tokenized else ""
        figures = f"{cold:.3f} | {resume:.3f} | {resume / cold:.1f} | {replay:.1f} | {theirs}"
        print(f"| {name} | {size or ''} | {figures} |", flush=True)

    print(f"datasets {datasets.__version__}")
    print("| Pipeline | Buffer | Cold start | Resume | Ratio | Replay | MosaicML's resume |")
    report("Plain", 0)
    for size in sizes:
        report("shuffle", size)
        report("map(tokenize).shuffle", size, tokenized=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main([int(each) for each in sys.argv[1:]] or [10_000, 100_000], Path(scratch))
