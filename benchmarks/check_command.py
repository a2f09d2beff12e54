"""How long `shimkit check` takes for datasets, in imports of torch and datasets."""

import subprocess
import sys
import time

from measure import Cost, ratio, report


def wall_time(*words: str) -> Cost:
    def cost() -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *words], check=True, capture_output=True, cwd="/")
        return time.perf_counter() - start

    return cost


if __name__ == "__main__":
    check = wall_time("-m", "shimkit", "check", "datasets-*")
    one_import = wall_time("-c", "import torch, datasets")
    report("shimkit check for datasets, in imports", ratio(check, one_import, 3), "<= 8")
