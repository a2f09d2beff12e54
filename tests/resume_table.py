"""Prints a count of the grid's pipelines that resume exactly."""

import logging
import os
import sys
import tempfile
import warnings

from shimkit._rigs.reproducing import offline_environment


def main():
    from support.oracle import CHAINS, EVERYTHING, GRID, only
    from support.patches import switched
    from support.streams import RELEASE

    def is_exact(pipeline, whole, chains):
        try:
            return all(pipeline.resumed(cuts, len(whole)) == whole for cuts in chains)
        except Exception:  # noqa: BLE001 - a crash on resume is one of the faults counted
            return False

    runnable = [(each, whole) for each in GRID if (whole := each.reference()) is not None]
    counts = []
    for patches, chains in (
        (switched(off=["all"]), CHAINS[:1]),
        (switched(off=["all"]), CHAINS),
        (only(EVERYTHING), CHAINS),
    ):
        with patches:
            counts.append(sum(is_exact(*case, chains) for case in runnable))
    print("|", " | ".join(map(str, [RELEASE, len(runnable), *counts])), "|")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    sys.unraisablehook = lambda _: None  # Loaders that crashed complain as they are collected.
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(offline_environment(scratch))
        main()
