"""Runs the five checks, and looks for a switch that cures each failure."""

import functools
from collections.abc import Callable
from typing import Any

from shimkit._verify import delivery_checks
from shimkit._verify.errors import CannotVerifyError
from shimkit._verify.pipeline import Pipeline
from shimkit._verify.progress import Progress
from shimkit._verify.readings import Readings
from shimkit._verify.report import Check, Finding, RankSize, Report
from shimkit._verify.resume_check import resume
from shimkit._verify.switches import switched_on, switches

_Checks = dict[str, Callable[[Readings], Finding]]


def verify(
    build: Callable[..., Any],
    ranks: int,
    workers: int,
    batch_size: int,
    max_rows: int,
    timeout: int,
    seed: int,
) -> Report:
    for name, value, least in (
        ("ranks", ranks, 1),
        ("workers", workers, 0),
        ("the batch size", batch_size, 1),
        ("the row budget", max_rows, 1),
        ("the timeout", timeout, 1),
    ):
        if not isinstance(value, int) or value < least:
            raise CannotVerifyError(f"{name} must be a whole number from {least} up, not {value!r}")
    checks: _Checks = {
        "repeatable": delivery_checks.repeatable,
        "resume": functools.partial(resume, seed=seed),
        "overlap": delivery_checks.overlap,
        "complete": delivery_checks.complete,
        "balance": delivery_checks.balance,
    }
    progress = Progress()

    def read() -> Readings:
        pipeline = Pipeline(build, ranks, workers, batch_size, timeout)
        return Readings(pipeline, max_rows, timeout, progress)

    try:
        readings = read()
        findings = {"repeatable": checks["repeatable"](readings)}
        if findings["repeatable"].ok is False:
            del checks["resume"]
            findings["resume"] = Finding(False, "no resume can be exact while two builds differ.")
        findings |= {
            name: check(readings) for name, check in checks.items() if name not in findings
        }
        cures = _cures({n: c for n, c in checks.items() if findings[n].ok is False}, read)
    finally:
        progress.clear()
    return Report(
        [
            Check(name, finding.ok, f"{finding.text} {cures.get(name, finding.remedy)}".strip())
            for name, finding in findings.items()
        ],
        [RankSize(len(each.batches), len(each.rows), each.is_whole) for each in readings.by_rank],
    )


def _cures(failed: _Checks, read: Callable[[], Readings]) -> dict[str, str]:
    cures: dict[str, str] = {}
    for switch in switches() if failed else ():
        # A patch for resuming leaves the uninterrupted stream alone.
        names = [n for n in failed if n not in cures and (n == "resume" or switch.changes_rows)]
        if not names:
            continue
        with switched_on(switch):
            readings = read()
            for name in names:
                try:
                    ok = failed[name](readings).ok
                except Exception:  # noqa: BLE001 - then it is no cure
                    break
                if ok is not False:
                    outcome = "passes" if ok else "finds no fault within the row budget"
                    cures[name] = f"{switch.advice} cures this: tried, the check {outcome}."
    return cures
