"""Runs the checks, and looks for a switch that cures each failure."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from shimkit._verify import delivery_checks, source_rows
from shimkit._verify.errors import CannotVerifyError
from shimkit._verify.pipeline import Pipeline
from shimkit._verify.progress import Progress
from shimkit._verify.readings import Readings
from shimkit._verify.report import Check, Finding, RankSize, Report
from shimkit._verify.rescale_check import CannotRescaleError, other_ranks
from shimkit._verify.resume_check import resume
from shimkit._verify.switches import switched_on, switches

_Checks = dict[str, Callable[[Readings], Finding]]
_RESUMES = ("resume", "rescale")


def verify(
    build: Callable[..., Any],
    ranks: int,
    workers: int,
    batch_size: int,
    max_rows: int,
    timeout: int,
    seed: int,
    resume_ranks: int | None,
) -> Report:
    for name, value, least in (
        ("ranks", ranks, 1),
        ("workers", workers, 0),
        ("the batch size", batch_size, 1),
        ("the row budget", max_rows, 1),
        ("the timeout", timeout, 1),
        ("the ranks to resume on", 1 if resume_ranks is None else resume_ranks, 1),
    ):
        if not isinstance(value, int) or value < least:
            raise CannotVerifyError(f"{name} must be a whole number from {least} up, not {value!r}")
    if resume_ranks == ranks:
        raise CannotVerifyError(f"the ranks to resume on must be another number than {ranks}")
    checks: _Checks = {
        "repeatable": delivery_checks.repeatable,
        "resume": functools.partial(resume, seed=seed),
        "overlap": source_rows.overlap,
        "complete": source_rows.complete,
        "balance": delivery_checks.balance,
    }
    progress = Progress()

    def read() -> Readings:
        pipeline = Pipeline(build, ranks, workers, batch_size, timeout)
        return Readings(pipeline, max_rows, timeout, progress)

    note, reports = "", logging.getLogger("shimkit.resume")
    reports.addFilter(_is_never_shown)  # These resumes are not the user's.
    try:
        readings = read()
        findings = {"repeatable": checks["repeatable"](readings)}
        if findings["repeatable"].ok is False:
            del checks["resume"]
            findings["resume"] = Finding(False, "no resume can be exact while two builds differ.")
        findings |= {
            name: check(readings) for name, check in checks.items() if name not in findings
        }
        is_resumable = findings["resume"].ok is not False
        if resume_ranks or (ranks > 1 and is_resumable):
            rescale = functools.partial(other_ranks, ranks=resume_ranks or ranks // 2, seed=seed)
            try:
                findings["rescale"], checks["rescale"] = rescale(readings), rescale
            except CannotRescaleError as error:
                # A job that keeps its ranks loses nothing by that, so it fails only if asked for.
                if resume_ranks:
                    findings["rescale"] = Finding(False, str(error))
                else:
                    note = f"Not checked: {error}"
        cures = _cures({n: c for n, c in checks.items() if findings[n].ok is False}, read)
    finally:
        progress.clear()
        reports.removeFilter(_is_never_shown)
    return Report(
        [
            Check(name, finding.ok, f"{finding.text} {cures.get(name, finding.remedy)}".strip())
            for name, finding in findings.items()
        ],
        [RankSize(len(each.batches), len(each.rows), each.is_whole) for each in readings.by_rank],
        note,
    )


def _is_never_shown(record: logging.LogRecord) -> bool:
    return False


def _cures(failed: _Checks, read: Callable[[], Readings]) -> dict[str, str]:
    cures: dict[str, str] = {}
    for switch in switches() if failed else ():
        # A patch for resuming leaves the uninterrupted stream alone.
        names = [n for n in failed if n not in cures and (n in _RESUMES or switch.changes_rows)]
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
