"""Writes the installed `datasets` release's samples in tests/patches/datasets/checkpoints.

Unpack the released shimkit whose checkpoints are to be kept into OLD, and run
`PYTHONPATH=OLD:OLD/tests python -P tests/write_checkpoint_samples.py`. A sample that exists is
never rewritten.
"""

import itertools
import json
import pickle
import sys
from dataclasses import asdict
from pathlib import Path

import datasets

import shimkit
from support.oracle import Pipeline
from support.streams import RELEASE

SAMPLES = Path(__file__).parent / "patches/datasets/checkpoints"
CUTS = {
    Pipeline("table", ("map",), shards=2): 5,
    Pipeline("parquet", ("map-batched", "filter"), shards=1): 4,
    Pipeline("table", ("shuffle-tiny", "filter"), shards=1, rows=61): 40,
    Pipeline("table", ("filter",), "loader-2", shards=2): 3,
    Pipeline("table", ("batch-by-column",), shards=1): 5,
    Pipeline("mixed", ("map", "node-split-2")): 3,
}


def ordinary_saves():
    for pipeline, cut in CUTS.items():
        if pipeline.reference() is not None:
            yield pipeline, cut, pipeline.read(cut)[1]


def interrupted_saves():
    """Save as a signal handler would while a table is decoded, where a mark counts no rows yet."""
    pipeline = Pipeline("parquet", ("filter",), shards=1, rows=300)
    stream, taken, saves = pipeline.build(), [], []

    def save(frame, event, _):
        if event == "call" and frame.f_code.co_name == "_batch_to_examples":
            saves.append((pipeline, len(taken), stream.state_dict()))

    sys.setprofile(save)
    taken.extend(stream)
    sys.setprofile(None)
    return [each for each in saves if '"rows": 0' in each[2].get("shimkit", {}).get("marks", "")][
        -1:
    ]


def as_json(saves):
    cases = [{"pipeline": asdict(each), "cut": cut, "state": state} for each, cut, state in saves]
    return ("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n").encode() if cases else b""


def pickled_in_mid_pass():
    """A stream that was resumed at row 5, and has read 4 more."""

    def build():
        table = datasets.Dataset.from_dict({"i": range(24)})
        return table.to_iterable_dataset().map(dict).shuffle(seed=0, buffer_size=4)

    shimkit.disable("datasets-resume-once")  # Or the loaded state is not in the pickle.
    first, resumed = build(), build()
    list(itertools.islice(first, 5))
    resumed.load_state_dict(first.state_dict())
    rows = iter(resumed)
    list(itertools.islice(rows, 4))
    return pickle.dumps(resumed)


if __name__ == "__main__":
    shimkit.enable("datasets-*")
    for name, content in {
        f"format-1/datasets-{RELEASE}.json": as_json(ordinary_saves()),
        f"format-1-interrupted/datasets-{RELEASE}.json": as_json(interrupted_saves()),
        f"pickles/datasets-{RELEASE}.pickle": pickled_in_mid_pass(),
    }.items():
        if content and not (SAMPLES / name).exists():
            (SAMPLES / name).parent.mkdir(exist_ok=True)
            (SAMPLES / name).write_bytes(content)
