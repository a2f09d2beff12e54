"""Holds `shimkit inspect` to what a real resume then does."""

import contextlib
import io
import json

from shimkit.cli import main
from support.patches import switched
from support.resume import Launch, Trace, on_ranks, start


def inspect(path):
    """Return the `resume` record of one checkpoint, with all that was said of it under `said`."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = main(["inspect", str(path), "--json"])
    *findings, resume = json.loads(output.getvalue())
    assert (resume["check"], code) == ("resume", int(resume["ok"] is False))
    return resume | {"said": " ".join(each["detail"] for each in findings)}


def save(train, job, folder, cuts, *, with_shimkit=True):
    launch = Launch(folder, save_at=cuts)
    with switched(off=[] if with_shimkit else ["all"]):
        return start(train, job, launch)[0], [launch.path(cut) for cut in cuts]


def resume_each(train, job, whole, paths):
    """Resume with shimkit's defaults, and name what became of the saved epoch's rows."""

    def resume(path):
        try:
            return train(job, Launch(path.parent / "rest", path))
        except Exception:  # noqa: BLE001 - each trainer fails in its own way
            return Trace(None, [])

    by_rank, _ = on_ranks(job, lambda: list(map(resume, paths)))
    return [
        _outcome(job, int(path.name.rpartition("-")[2]), whole, rest)
        for path, rest in zip(paths, zip(*by_rank, strict=True), strict=True)
    ]


def _outcome(job, cut, whole, rest):
    if any(trace.batches is None for trace in rest):
        return "fails"
    end = (cut // job.epoch_steps + 1) * job.epoch_steps

    def rest_of_epoch(traces):
        batches = (batch for trace in traces for batch in trace.since(cut))
        return sorted(repr(row) for step, rows in batches if step < end for row in rows)

    return "exact" if rest_of_epoch(whole) == rest_of_epoch(rest) else "other rows"


def assert_verdicts(train, job, folder, expected, *, with_shimkit=True, damage=None):
    """`expected` has the verdict for each step. Any but "unproven" is what a resume does."""
    job = job.but(max_steps=-(-(max(expected) + 1) // job.epoch_steps) * job.epoch_steps)
    whole, paths = save(train, job, folder, tuple(expected), with_shimkit=with_shimkit)
    for path in paths if damage else ():
        damage(path)
    records = list(map(inspect, paths))
    verdicts = [each["verdict"] for each in records]
    assert verdicts == list(expected.values()), records
    sure = {path: each for path, each in zip(paths, verdicts, strict=True) if each != "unproven"}
    due = [each if each in ("exact", "fails") else "other rows" for each in sure.values()]
    assert resume_each(train, job, whole, list(sure)) == due
    return records
