"""The jobs of `guards.py` in counted instructions, which a busy machine does not change.

`guard_instructions.py [LIBRARY ...]` needs valgrind and cc, and takes minutes for each job.
Only rank 0's main thread is counted. The guard's thread ticks by the clock, and so would count as
many times over as valgrind is slow; its share of a core is measured apart, in `guards.py`.
"""

import ctypes
import gc
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from guards import JOBS, Prepare

import shimkit
from measure import report
from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._rigs.reproducing import offline_environment

CALLGRIND = "valgrind -q --tool=callgrind --instr-atstart=no --separate-threads=yes"
CALLGRIND += " --callgrind-out-file=%p"
COUNTER = b"""#include <valgrind/callgrind.h>
void start(void) { CALLGRIND_START_INSTRUMENTATION; }
void stop(void) { CALLGRIND_DUMP_STATS; CALLGRIND_STOP_INSTRUMENTATION; }
"""


def overhead(prepare: Prepare, library: str, rank: int) -> float:
    def count(switch: str) -> int:
        getattr(shimkit, switch)(f"{library}-empty-shard")
        prepare()()  # Warm the caches.
        work = prepare()
        gc.disable()  # Or a full collection may fall on one side.
        counter = ctypes.CDLL("./counter.so")
        torch.distributed.barrier()
        counter.start()
        work()
        counter.stop()
        gc.enable()
        last = max(Path().glob(f"{os.getpid()}.*-01"), key=lambda path: int(path.suffix[1:-3]))
        return int(last.read_text().rpartition("totals:")[2])

    return count("enable") / count("disable")


def main(libraries: list[str]) -> None:
    warnings.simplefilter("ignore")
    shimkit.disable("all")
    torch.set_num_threads(1)
    for library, name, job, goal in JOBS:
        if library in libraries or not libraries:
            outcomes = run_ranks(partial(overhead, job(), library), deadline=3600)
            report(f"{library} on two ranks: {name}, instructions", results_of(outcomes)[0], goal)


if __name__ == "__main__":
    if "valgrind" in os.environ.get("LD_PRELOAD", ""):
        main(sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "counter.so"]
            subprocess.run(build, input=COUNTER, cwd=scratch, check=True)
            script = [sys.executable, os.path.abspath(__file__), *sys.argv[1:]]
            environment = {**os.environ, **offline_environment(scratch)}
            subprocess.run([*CALLGRIND.split(), *script], cwd=scratch, env=environment, check=True)
