"""The price of a correct map and filter resume: shimkit's, beside that of upstream's own fix.

Usage: upstreams_fix.py PYTHON_WITH_4_8_4 PYTHON_WITH_5_0_1
"""

import subprocess
import sys

from measure import Cost, ratio, report

READ = """
import collections, time, datasets
rows = {{"i": range(20_000), "text": ["some text " * 20] * 20_000}}
stream = datasets.Dataset.from_dict(rows).to_iterable_dataset().{step}
start = time.process_time()
collections.deque(stream, maxlen=0)
print(time.process_time() - start)
"""


def reading(python: str, step: str, first_line: str = "") -> Cost:
    command = [python, "-c", first_line + READ.format(step=step)]
    return lambda: float(subprocess.check_output(command))


def main(faulty: str, fixed: str) -> None:
    for step in ("map(dict)", "filter(bool)"):
        unpatched = reading(faulty, step)
        for name, cost in (
            ("4.8.4 with shimkit", reading(faulty, step, "import shimkit")),
            ("5.0.1 without", reading(fixed, step)),
        ):
            report(f"Rows per second, {step}: {name}, against 4.8.4", ratio(unpatched, cost, 5))


if __name__ == "__main__":
    main(*sys.argv[1:])
