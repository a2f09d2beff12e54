"""Prints one trainer's row of the table in docs/resume.md: `python tests/trainer_table.py NAME`."""

import importlib
import os
import sys
import tempfile

from shimkit._rigs.reproducing import offline_environment

# The module and function of each trainer, and the habits of its loop.
TRAINERS = {
    "transformers": ("transformers", "train", ()),
    "trl": ("trl", "train_sft", ()),
    "accelerate": ("accelerate", "train", ("set-epoch",)),
    "lightning": ("lightning", "train", ("set-epoch", "after-epoch")),
    "fabric": ("lightning", "train_with_fabric", ("set-epoch", "after-epoch")),
    "torchtitan": ("torchtitan", "train", ()),
}


def main(name):
    from support.patches import switched
    from support.resume import Job, judge

    module, function, habits = TRAINERS[name]
    train = getattr(importlib.import_module(f"support.resume_{module}"), function)
    jobs = [Job("plain"), Job("shuffle"), Job("filter", ranks=2, dispatch=True)]
    cells = []
    for switches in ({"off": ["all"]}, {}, {"on": ["exact-resume"]}):
        with switched(**switches):
            results = [judge(train, job.but(habits=habits), may_fail=True)[0] for job in jobs]
        verdicts = [verdict for result in results for verdict in result.values()]
        cells.append(" / ".join(str(sum(column)) for column in [*zip(*verdicts, strict=True)][::2]))
    print(f"| {name} | {len(verdicts)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in TRAINERS:
        sys.exit(f"name one of: {', '.join(TRAINERS)}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(offline_environment(scratch))
        os.chdir(scratch)
        main(sys.argv[1])
