"""The resume oracle that all trainers share.

Stop a job at a step, start it again from the trainer's own checkpoint, and every rank must train on
the rows of the uninterrupted job, at the same steps. A trainer takes part through a function
`train(job, launch)`, which runs on each rank and returns a `Trace`. Each job also runs with shimkit
off: the uninterrupted one must be the same, and no resume may be right only without shimkit.
"""

import collections
import dataclasses
import math
import os
import signal
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import datasets
import pytest
import torch
import torch._dynamo  # Optimizers import it. Once here, and not in each rank.
import torchdata.stateful_dataloader  # noqa: F401 - once, and not in each rank
from datasets.distributed import split_dataset_by_node

import shimkit
from shimkit._core.registry import REGISTRY
from shimkit._rigs.messages import shimkit_log
from shimkit._rigs.ranks import results_of, run_ranks
from support.patches import switched

SHARDS, ROWS, BATCHES = 4, 96, 24


@dataclasses.dataclass(frozen=True, repr=False)
class Job:
    """An epoch has 24 batches on each rank."""

    data: str = "filter"
    ranks: int = 1
    workers: int = 0
    accumulation: int = 1
    dispatch: bool = False
    persistent: bool = False
    batch_size: int = 0
    max_steps: int = 0
    engine: str = ""  # "fsdp2", "tensor", "zero-2" or "zero-3"
    habits: tuple[str, ...] = ()  # What only one trainer's function understands.

    def __repr__(self):
        changed = [f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        values = {name: getattr(self, name) for name in changed if name not in ("data", "habits")}
        return "-".join([self.data, *(f"{k}={v}" for k, v in values.items()), *self.habits])

    @property
    def epoch_steps(self):
        return math.ceil(BATCHES / self.accumulation)

    @property
    def steps(self):
        return self.max_steps or 2 * self.epoch_steps + 3

    @property
    def loader_options(self):
        batch_size = self.batch_size or ROWS // BATCHES // self.ranks
        workers = {"num_workers": self.workers, "persistent_workers": self.persistent}
        return {"batch_size": batch_size} | workers

    def seed(self, launch):
        """Call once the model is made. "unseeded" is another seed for each start of the job."""
        if "unseeded" in self.habits:
            torch.manual_seed(1 + len(str(launch.resume or "")))
        if "seeded-apart" in self.habits:
            torch.manual_seed(torch.initial_seed() + torch.distributed.get_rank())

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


class Launch(NamedTuple):
    """One start of a job. It saves in `folder`, as `checkpoint-<step>`."""

    folder: Path
    resume: Path | None = None
    save_at: tuple[int, ...] = ()
    save_at_once: bool = False  # Straight after the load.
    kill_at: int | None = None

    def path(self, step):
        return self.folder / f"checkpoint-{step}"

    def begin_step(self, step):
        if step == self.kill_at:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


class Trace(NamedTuple):
    batches: list[tuple[int, list[int]]]  # The steps done before it, and its rows.
    weights: list[float]

    def since(self, step):
        return [batch for batch in self.batches if batch[0] >= step]


class Verdict(NamedTuple):
    rows: bool  # The saved epoch goes on as it would have, and later ones hold the same rows.
    order: bool
    weights: bool


class Net(torch.nn.Module):
    """Has dropout, so that its weights depend on the rows, their order and the random state."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        linear = torch.nn.Linear
        self.layers = torch.nn.Sequential(linear(1, 8), torch.nn.Dropout(0.5), linear(8, 1))

    def forward(self, row):
        return (self.layers(row.float()[:, None] / ROWS) - 1).square().mean()


def weights_of(model):
    """Of a sharded model, they are this rank's."""
    shards = [getattr(each, "ds_tensor", each) for each in model.parameters()]
    shards = [each.to_local() if hasattr(each, "to_local") else each for each in shards]
    return torch.cat([each.detach().flatten() for each in shards]).tolist()


class Stateless(torch.utils.data.IterableDataset):
    def __init__(self, rank=0, ranks=1):
        self.rows = list(range(rank, ROWS, ranks))

    def share(self):
        worker = torch.utils.data.get_worker_info()
        return self.rows[worker.id :: worker.num_workers] if worker else self.rows

    def __iter__(self):
        return ({"row": row} for row in self.share())


class Stateful(Stateless):
    done = 0

    def __iter__(self):
        for row in self.share()[self.done :]:
            self.done += 1
            yield {"row": row}
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def _is_kept(row):
    """Drop three rows of each shard, from another place in each."""
    shard, offset = divmod(row["row"], ROWS // SHARDS + 3)
    return offset // 3 != 2 * shard


def dataset(job, rank=0, ranks=1):
    """Return the job's data, or one rank's share of it."""
    if job.data == "table":  # The trainers split this themselves.
        return [{"row": row} for row in range(ROWS)]
    if job.data in ("stateless", "stateful"):
        return (Stateless if job.data == "stateless" else Stateful)(rank, ranks)
    rows = {"filter": ROWS + 3 * SHARDS, "ragged": ROWS - 1}.get(job.data, ROWS)
    shards = 1 if "one-shard" in job.habits else SHARDS
    stream = datasets.Dataset.from_dict({"row": range(rows)}).to_iterable_dataset(shards)
    if ranks > 1:
        stream = split_dataset_by_node(stream, rank, ranks)
    if job.data == "filter":
        return stream.filter(_is_kept)
    if job.data == "map":
        return stream.map(lambda rows: {"row": rows["row"][::-1]}, batched=True, batch_size=5)
    if job.data == "shuffle":
        return stream.shuffle(seed=1, buffer_size=6)
    return stream


def on_ranks(job, function):
    """Return what `function()` returns on each rank, and what shimkit says on all of them."""

    def recording(rank):
        if "two-nodes" in job.habits:
            os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=str(rank))
        with warnings.catch_warnings(record=True) as caught, shimkit_log() as logged:
            warnings.simplefilter("always")
            result = function()
        warned = [str(w.message) for w in caught if w.category is shimkit.ShimkitWarning]
        return result, warned + logged

    results = results_of(run_ranks(recording, job.ranks, deadline=150))
    return [result for result, _ in results], [each for _, said in results for each in said]


def start(train, job, launch):
    """Run a job in new processes. Return each rank's trace, and the warnings."""
    return on_ranks(job, lambda: train(job, launch))


def resume_lines(train, job, launch):
    """Run a job in new processes. Return the lines about a resume, of all ranks together."""

    def listening():
        with shimkit_log("shimkit.resume") as lines:
            train(job, launch)
        return lines

    return [line for lines in on_ranks(job, listening)[0] for line in lines]


def the_resume_line(train, job, cut, folder, then=None):
    """A fresh run says nothing, and a resume one line."""
    first = Launch(folder, save_at=(cut,))
    assert resume_lines(train, job.but(max_steps=cut + 1), first) == []
    then = (then or job).but(max_steps=cut + 5)
    (line,) = resume_lines(train, then, Launch(folder / "rest", first.path(cut)))
    assert REGISTRY.knows(line.rpartition("(")[2].rstrip(")"))
    return line


def rows_by_epoch(job, traces):
    epochs = collections.defaultdict(list)
    for step, rows in (batch for trace in traces for batch in trace.batches):
        epochs[step // job.epoch_steps] += rows
    return {epoch: sorted(rows, key=repr) for epoch, rows in epochs.items()}


def _verdict(job, cut, whole, rest):
    """`whole` and `rest` hold each rank's trace of the uninterrupted job and the resumed one."""
    pairs, end = list(zip(whole, rest, strict=True)), -cut % job.epoch_steps + cut
    goes_on = all(
        [(step, rows if step < end else None) for step, rows in theirs.batches]
        == [(step, rows if step < end else None) for step, rows in ours.since(cut)]
        for ours, theirs in pairs
    )
    expected, got = rows_by_epoch(job, whole), rows_by_epoch(job, rest)
    are_whole = end > job.epoch_steps or got.get(1) == expected[1]  # The third is cut short.
    return Verdict(
        rows=goes_on and are_whole,
        order=all(theirs.batches == ours.since(cut) for ours, theirs in pairs),
        weights=all(theirs.weights == ours.weights for ours, theirs in pairs),
    )


def judge(train, job, *, only=None, may_fail=False):
    """Resume at each kind of place. Return the verdicts, the uninterrupted traces and messages."""
    epoch = job.epoch_steps
    early, late = epoch // 2, epoch + epoch // 2 + 1
    cuts = {"first epoch": early, "end of an epoch": epoch, "later epoch": late}
    if not (job.workers or job.engine):  # Starting those takes most of the time.
        cuts |= {"before the last step": 2 * epoch - 1, "end of a later epoch": 2 * epoch}
    chained = {"twice in a row": late + 1, "straight after a load": late}

    def resumes():
        # Without a shared folder, each node sees only what its own ranks have written.
        folder = Path(scratch, os.environ.get("GROUP_RANK", ""))
        first = Launch(folder / "whole", save_at=tuple(cuts.values()))
        again = Launch(folder / "again", first.path(late), save_at=(late + 1,), save_at_once=True)
        plan = {name: Launch(folder / "rest", first.path(cut)) for name, cut in cuts.items()}
        plan |= {name: Launch(folder / "rest", again.path(cut)) for name, cut in chained.items()}
        traces = {"whole": train(job, first)}
        assert {step for step, _ in traces["whole"].batches} == set(range(job.steps))
        for name, launch in (plan | {"later epoch": again}).items():
            if only is None or name in only or (launch is again and only & chained.keys()):
                torch.distributed.barrier()
                try:
                    traces[name] = train(job, launch)
                except Exception:
                    if not may_fail:
                        raise
                    traces[name] = Trace([], [])
        return traces

    with tempfile.TemporaryDirectory() as scratch:
        ranks, said = on_ranks(job, resumes)
    traces = {name: [each[name] for each in ranks] for name in ranks[0]}
    whole = traces.pop("whole")
    verdicts = {n: _verdict(job, (cuts | chained)[n], whole, rest) for n, rest in traces.items()}
    return verdicts, whole, said


def assert_resumes(train, job, *, weights, order=True, says=(), may_say=(), crashes_with=""):
    """Every resume has the right rows, and if asked their order and the right weights.

    What is not asked for must still hold wherever it does without shimkit. `crashes_with` is the
    error that ends even the uninterrupted job without shimkit.
    """
    verdicts, whole, said = judge(train, job)
    needed = Verdict(True, order, weights)
    wrong = {n: v for n, v in verdicts.items() if any(map(bool.__lt__, v, needed))}
    assert not wrong, f"{wrong}, with messages {set(said)}"
    unexpected = {each for each in said if not any(part in each for part in (*says, *may_say))}
    assert not unexpected, unexpected
    assert all(any(phrase in each for each in said) for phrase in says), said
    # A resume that is right in every way cannot be worse, so those need not be run again.
    imperfect = {name for name, verdict in verdicts.items() if not all(verdict)}
    with switched(off=["all"]):
        if crashes_with:
            with pytest.raises(RuntimeError, match=crashes_with):
                judge(train, job, only=set())
            return whole
        without, unpatched, _ = judge(train, job, only=imperfect, may_fail=True)
    assert unpatched == whole or "is-mended" in job.habits
    worse = {n: v for n, v in without.items() if any(map(bool.__lt__, verdicts[n], v))}
    assert not worse, f"right only without shimkit: {worse}"
    return whole


def assert_survives_kills(train, job, folder):
    """SIGKILL the job in its first epoch and again in its second, each time after a save."""
    early, late = job.epoch_steps // 2, job.epoch_steps + job.epoch_steps // 2
    whole, _ = start(train, job, Launch(folder / "whole", save_at=(early, late)))
    launch = Launch(folder / "killed", save_at=(early, late))
    for saved in (early, late):
        doomed = launch._replace(kill_at=saved + 2)
        outcomes = run_ranks(lambda rank, doomed=doomed: train(job, doomed), job.ranks)
        assert ("died", -signal.SIGKILL) in [outcome[:2] for outcome in outcomes], outcomes
        launch = launch._replace(resume=launch.path(saved))
    rest, said = start(train, job, launch)
    assert [trace.batches for trace in rest] == [trace.since(late) for trace in whole]
    assert [trace.weights for trace in rest] == [trace.weights for trace in whole]
    assert said == []


def assert_does_no_harm(train, job, folder):
    """The uninterrupted job is the same with and without, and checkpoints pass both ways.

    Returns the traces of the resumes: of ours without shimkit, and of upstream's with it.
    """
    cut = job.epoch_steps // 2
    ours, theirs = (Launch(folder / name, save_at=(cut,)) for name in ("ours", "theirs"))

    def run(switch, pattern, launch):
        def switched():
            switch(pattern)
            return train(job, launch)

        return on_ranks(job, switched)[0]

    on, off = (shimkit.enable, "exact-resume"), (shimkit.disable, "all")
    assert run(*on, ours) == run(*off, theirs)
    without = run(*off, Launch(folder / "rest", ours.path(cut)))
    older = run(*on, Launch(folder / "rest", theirs.path(cut)))
    assert all(trace.batches for trace in (*without, *older))
    return without, older


def resume_changed(train, job, folder, **changes):
    """Save in the first epoch, and resume with other settings. Return the warnings."""
    cut = job.epoch_steps // 2
    first = Launch(folder, save_at=(cut,))
    start(train, job, first)
    changed = job.but(batch_size=job.loader_options["batch_size"]).but(**changes)

    def resume():
        try:
            return bool(train(changed, Launch(folder / "rest", first.path(cut))).batches)
        except (AssertionError, RuntimeError):  # torchdata refuses another number of workers.
            return False

    went_on, said = on_ranks(changed, resume)
    return all(went_on), said
