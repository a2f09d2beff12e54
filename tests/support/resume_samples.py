"""Checkpoints as earlier releases of shimkit wrote them. They are never rewritten.

A new format gets a new folder: `python -m support.resume_samples TRAINER`, from `tests/`.
"""

import importlib
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import shimkit
from shimkit._loaders.position import FORMAT
from support.resume import Job, Launch, start

SAMPLES = Path(__file__).parents[1] / "patches"
STEP = 40
# The library, the function and the job. The dataset's own state is the same on every release.
_TRAINERS = {
    "transformers": ("transformers", "train", Job("stateful", dispatch=True)),
    "accelerate": ("accelerate", "train", Job("stateful", ranks=2, dispatch=True)),
    "lightning": ("lightning", "train", Job("stateful", ranks=2)),
    "fabric": ("lightning", "train_with_fabric", Job("stateful", ranks=2)),
}


def _parts(name):
    library, function, job = _TRAINERS[name]
    train = getattr(importlib.import_module(f"support.resume_{library}"), function)
    return SAMPLES / library / "checkpoints", train, job


def assert_samples_resume(name, scratch):
    shimkit.enable("exact-resume")
    folder, train, job = _parts(name)
    samples = sorted(folder.glob(f"format-*/{name}"))
    assert len(samples) == FORMAT
    whole, _ = start(train, job, Launch(scratch))
    for sample in samples:
        rest, said = start(train, job, Launch(scratch, sample))
        assert [trace.batches for trace in rest] == [trace.since(STEP) for trace in whole]
        # The sample's own steps ran on another machine, whose last digits may differ.
        assert rest[0].weights == pytest.approx(whole[0].weights, abs=1e-5)
        assert [each for each in said if "from an older shimkit" not in each] == [], said


if __name__ == "__main__":
    shimkit.enable("exact-resume")
    folder, train, job = _parts(sys.argv[1])
    sample = folder / f"format-{FORMAT}" / sys.argv[1]
    if sample.exists():
        sys.exit(f"{sample} exists")
    with tempfile.TemporaryDirectory() as scratch:
        launch = Launch(Path(scratch), save_at=(STEP,))
        start(train, job, launch)
        # Not needed for a resume, and they name folders of the machine that wrote them.
        for path in Path(scratch).glob("*/training_args.bin"):
            path.unlink()
        sample.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(launch.path(STEP), sample)
