"""torchtitan's loader alone, with no model, where any overhead weighs the most."""

import itertools
import os
import tempfile

from measure import cpu_time, ratio, report, switching
from shimkit.patches._reproducing import offline_environment
from shimkit.patches.torchtitan import _rig


def main() -> None:
    _rig.import_loader()
    paths = _rig.write_files([["a row of text to train on " * 10] * 4000] * 2)

    def cost() -> float:
        batches = iter(_rig.build_loader(paths, rank=0, length=2048))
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
