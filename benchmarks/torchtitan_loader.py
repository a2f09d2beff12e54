"""torchtitan's loader alone, with no model, where any overhead weighs the most."""

import itertools
import os
import tempfile

from measure import cpu_time, ratio, report, switching
from shimkit._rigs import torchtitan_loader
from shimkit._rigs.reproducing import offline_environment


def main() -> None:
    torchtitan_loader.import_loader()
    paths = torchtitan_loader.write_files([["a row of text to train on " * 10] * 4000] * 2)

    def cost() -> float:
        batches = iter(torchtitan_loader.build_loader(paths, rank=0, length=2048))
        next(batches)
        spent = cpu_time(lambda: list(itertools.islice(batches, 200)))
        getattr(batches, "close", lambda: None)()  # Stop the prefetch thread.
        return spent

    report("torchtitan's loader", ratio(*switching("torchtitan-*", cost), 41))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(offline_environment(scratch))
        os.chdir(scratch)
        main()
        os.chdir("/")
