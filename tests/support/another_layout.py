"""The oracle for a job that is resumed on one layout after another."""

import collections
import signal

from shimkit._rigs.ranks import run_ranks
from support.resume import ROWS, Job, Launch, start


def layouts(data, *settings, **common):
    """Each setting holds the ranks, the batch size, and perhaps the workers and accumulation."""
    names = ("ranks", "batch_size", "workers", "accumulation")
    return [Job(data, **dict(zip(names, each, strict=False)), **common) for each in settings]


def global_batch(job):
    return job.ranks * job.loader_options["batch_size"] * job.accumulation


def steps_in(traces, before=None):
    """Return the rows of each step, on all ranks together."""
    steps = collections.defaultdict(list)
    for step, rows in (batch for trace in traces for batch in trace.batches):
        steps[step] += rows
    return {n: sorted(rows, key=repr) for n, rows in steps.items() if before is None or n < before}


def run_chain(train, jobs, cuts, folder):
    """Save each job but the last at its cut, and resume the next from there. Return the steps."""
    steps, said, resume = {}, [], None
    for index, (job, cut) in enumerate(zip(jobs, [*cuts, None], strict=True)):
        launch = Launch(folder / str(index), resume, save_at=(cut,))
        traces, messages = start(train, job, launch)
        assert len({len(trace.batches) for trace in traces}) == 1, "the ranks' shares are uneven"
        assert not steps.keys() & steps_in(traces).keys(), "the step counter went back"
        steps |= steps_in(traces, before=cut)
        said, resume = said + messages, launch.path(cut)
    assert list(steps) == list(range(len(steps)))
    return list(steps.values()), said


def assert_whole_epochs(steps, rows, *, epochs, padding):
    """Each epoch holds each row, and repeats at most `padding` rows, all in its last two steps."""
    steps = iter(steps)
    for epoch in range(epochs):
        seen, repeats = set(), []
        while len(seen) < rows:
            step = next(steps, None)
            assert step, f"epoch {epoch} ends after {len(seen)} of {rows} rows"
            repeats.append(len(step) - len(set(map(repr, step)) - seen))
            seen.update(map(repr, step))
        assert not any(repeats[:-2]), f"epoch {epoch} repeats rows: {repeats}"
        assert sum(repeats) <= padding, f"epoch {epoch} repeats rows: {repeats}"
    return list(steps)


def assert_goes_on(train, jobs, cuts, folder, *, may_say=()):
    """The saved epoch and the next are whole. The same global batch gives the same steps."""
    rows = ROWS - (jobs[0].data == "ragged")
    last = cuts[-1] + 2 * (rows // global_batch(jobs[-1]) + 2)
    ends = [*(cut + 1 for cut in cuts), last]
    jobs = [job.but(max_steps=end) for job, end in zip(jobs, ends, strict=True)]
    steps, said = run_chain(train, jobs, cuts, folder)
    assert_whole_epochs(steps, rows, epochs=2, padding=global_batch(jobs[-1]) - 1)
    assert not [each for each in said if not any(part in each for part in may_say)]
    if len(set(map(global_batch, jobs))) == 1:
        first = jobs[0].but(max_steps=rows // global_batch(jobs[0]))
        whole = steps_in(start(train, first, Launch(folder / "whole"))[0])
        assert steps[: len(whole)] == list(whole.values())


def assert_killed_on_three_and_finished_on_two(train, job, folder):
    three, two = job.but(ranks=3, batch_size=2), job.but(ranks=2, batch_size=3, max_steps=16)
    whole, _ = start(train, three.but(max_steps=16), Launch(folder / "whole"))
    doomed = Launch(folder / "killed", save_at=(5,), kill_at=7)
    outcomes = run_ranks(lambda rank: train(three, doomed), 3)
    assert ("died", -signal.SIGKILL) in [outcome[:2] for outcome in outcomes], outcomes
    rest, _ = start(train, two, Launch(folder / "rest", doomed.path(5)))
    assert steps_in(rest) == {n: rows for n, rows in steps_in(whole).items() if n >= 5}


def refusal(train, job, changed, folder):
    """Return the error with which every rank refuses a resume, before any step."""
    first = Launch(folder, save_at=(5,))
    start(train, job.but(max_steps=6), first)
    launch = Launch(folder / "rest", first.path(5), kill_at=5)
    outcomes = run_ranks(lambda rank: train(changed, launch), changed.ranks)
    assert {outcome.error for outcome in outcomes} == {"ValueError"}, outcomes
    return outcomes[0].value
