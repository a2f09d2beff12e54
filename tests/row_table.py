"""Prints a count of the seeded pipelines that deliver each row once."""

import logging
import os
import sys
import tempfile

from shimkit._rigs.reproducing import offline_environment

PIPELINES = 200


def main():
    from support.patches import switched
    from support.row_oracle import cases
    from support.streams import RELEASE

    drawn = cases(PIPELINES)
    with switched(off=["all"]):
        before = sum(not case.fault() for case in drawn)
    left = {case: fault for case in drawn if (fault := case.fault())}
    print(f"| {RELEASE} | {len(drawn)} | {before} | {len(drawn) - len(left)} |")
    for case, fault in left.items():
        print(f"{case} {fault}", file=sys.stderr)


if __name__ == "__main__":
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(offline_environment(scratch))
        main()
