"""What the tests of the shard guards share. Run as a module, it is a rank under torchrun."""

import contextlib
import os
import random
import re
import runpy
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import datasets
import torch
import torch._dynamo  # Or each forked rank imports it with its first optimizer.
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node

import shimkit
from shimkit._rigs.ranks import is_stranded, results_of, run_ranks
from support.patches import switched

HANG = 3  # Seconds. The same runs take well under one when they are healthy.


def row(value):
    return {"x": torch.tensor([float(value)])}


class Passes(torch.utils.data.IterableDataset):
    """A stream with `sizes[n]` rows in its nth pass. The last size repeats."""

    def __init__(self, *sizes, pause_when_empty=0):
        self.sizes, self.pause_when_empty, self.begun = sizes, pause_when_empty, 0

    def __iter__(self):
        size = self.sizes[min(self.begun, len(self.sizes) - 1)]
        self.begun += 1
        time.sleep(0 if size else self.pause_when_empty)
        yield from (row(index + 1 + dist.get_rank() / 2) for index in range(size))


class Dealt(torch.utils.data.IterableDataset):
    """A `datasets` stream of 4 shards over 2 ranks, with a filter that keeps two of the shards."""

    def __init__(self, rank, kept):
        def rows(shards):
            yield from ({"shard": shard} for shard in shards for _ in range(2))

        stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1, 2, 3]})
        stream = split_dataset_by_node(stream, rank, 2).filter(lambda r: r["shard"] in kept)
        self.stream = lambda: stream  # Out of sight of accelerate-split-twice, which would undo it.

    def set_epoch(self, epoch):
        self.stream().set_epoch(epoch)

    def __iter__(self):
        yield from (row(each["shard"]) for each in self.stream())


def first_empty(kept):
    """Return the first (rank, epoch) that `Dealt` leaves empty. The deal varies with `datasets`."""
    for epoch in range(20):
        for rank in range(2):
            stream = Dealt(rank, kept)
            stream.set_epoch(epoch)
            if not list(stream):
                return rank, epoch
    raise AssertionError("no deal empties a rank")


def deals():
    """Return pairs of shards that empty a rank from the start, and only at a rollover."""
    epochs = {kept: first_empty(kept)[1] for kept in [(0, 1), (0, 2), (0, 3)]}
    return {
        "from the start": next(kept for kept, epoch in epochs.items() if epoch == 0),
        "at a rollover": next(kept for kept, epoch in epochs.items() if epoch > 0),
    }


def uneven_stream(rows):
    """Return a `dataset` function for the resume oracle, in which rank 0 has a longer shard."""

    def dataset(job, *place):
        table = datasets.Dataset.from_dict({"row": range(rows + 16 * (dist.get_rank() == 0))})
        stream = table.to_iterable_dataset(4)
        return stream.shuffle(seed=1, buffer_size=6) if job.data == "shuffle" else stream

    return dataset


class Net(torch.nn.Module):
    """Its dropout makes the weights depend on the random state."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.3))

    def forward(self, x, labels=None):
        return {"loss": self.layers(x).square().mean()}


def fingerprint(model):
    """Return the weights, the random state and the number of collectives so far."""
    weights = [each.tolist() for each in model.parameters()]
    collectives = dist.group.WORLD._get_sequence_number_for_group()
    assert collectives > 0
    return weights, torch.get_rng_state().tolist(), random.random(), collectives


def collect_on_rank_0():
    """Gloo counts `send` and `recv`, so with two peers rank 0's count is ahead for good."""
    if dist.get_rank():
        dist.send(torch.ones(1), 0)
    else:
        for peer in range(1, dist.get_world_size()):
            dist.recv(torch.zeros(1), peer)


def completed(function):
    return results_of(run_ranks(function))


def unguarded(function, deadline=120, ranks=2, backend="gloo"):
    with switched(off=["*-empty-shard"]):
        return run_ranks(function, ranks, deadline, until_stuck=True, backend=backend)


class Observed(NamedTuple):
    outcomes: list
    warnings: list  # Of all ranks, also those that hung.

    @property
    def results(self):
        return results_of(self.outcomes)

    @property
    def is_named(self):
        return bool(self.warnings) or any(o.error == "EmptyShardError" for o in self.outcomes)


def observe(function, ranks=2, *, until_warned=False, backend="gloo"):
    """Run a job with its warnings recorded, and not raised as they are elsewhere in the tests."""
    with tempfile.TemporaryDirectory() as folder:

        def record(message, category, *details):
            if category is shimkit.ShimkitWarning:
                Path(folder, f"{os.getpid()}.partial").write_text(str(message))
                Path(folder, f"{os.getpid()}.partial").rename(f"{folder}/{time.time_ns()}.txt")

        def recording(rank):
            warnings.simplefilter("always", shimkit.ShimkitWarning)
            warnings.showwarning = record
            return function(rank)

        def warned():
            return [path.read_text() for path in sorted(Path(folder).glob("*.txt"))]

        def is_named():
            return until_warned and bool(warned())

        outcomes = run_ranks(recording, ranks, 60, until=is_named, backend=backend)
        return Observed(outcomes, warned())


def random_passes(generator, ranks=2, passes=3):
    """Return each rank's number of batches in each pass. Most ranks are like the first."""
    usual = [generator.choice([1, 2, 3, 4]) for _ in range(passes)]
    return [
        [generator.choice([0, 1, 2, 3, 5]) if generator.random() < 0.25 else n for n in usual] + [2]
        for _ in range(ranks)
    ]


def assert_follows_the_rule(job, ranks=2, *, must_raise, backend="gloo"):
    """A job that finishes and trains without the guards does so with them. Any other is named.

    `job` returns its number of steps. Return whether it is valid.
    """
    off = unguarded(job, ranks=ranks, backend=backend)
    if all(outcome.kind == "returned" and outcome.value for outcome in off):
        with without_timers():
            assert observe(job, ranks, backend=backend).results == results_of(off)
        return True
    on = observe(job, ranks, until_warned=not must_raise, backend=backend)
    assert on.is_named, (off, on)
    if must_raise:
        assert any(outcome.error == "EmptyShardError" for outcome in on.outcomes), (off, on)
    return False


def assert_drift_gets_one_warning(job, trainer, steps):
    with without_timers():
        assert observe(job).results == [steps, steps]
    seen = observe(job)
    assert seen.results == [steps, steps]
    (warning,) = seen.warnings
    assert warning.startswith(f"{trainer}: uneven shard on rank 1 of 2")
    assert "different epochs" in str(completed(strictly(job))[1])


def assert_same_when_unguarded(function):
    def seeded(rank):
        random.seed(0)
        return function(rank)

    assert completed(seeded) == results_of(unguarded(seeded))


def assert_stuck(outcomes):
    """The job neither finished nor said what is wrong. Gloo may abort on mismatched collectives."""
    assert is_stranded(outcomes), outcomes


def assert_reported(outcome, trainer, rank, epoch, fault="empty", ranks=2):
    assert outcome.error == "EmptyShardError", outcome.traceback or outcome
    headline = f"{trainer}: {fault} shard on rank {rank} of {ranks} in epoch {epoch}."
    assert outcome.value.startswith(headline), outcome.value
    assert "Likely causes:\n  - " in outcome.value
    assert "Remedies:\n  - " in outcome.value
    assert re.search(r"set SHIMKIT_DISABLE=\w+(-fabric)?-empty-shard\.$", outcome.value)
    assert outcome.traceback.count("Likely causes:") == 1


def with_warnings(function):
    """Make a rank return its result and the shimkit warnings that it issued."""

    def recording(rank):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = function(rank)
        return result, [str(w.message) for w in caught if w.category is shimkit.ShimkitWarning]

    return recording


def strictly(function):
    """Make a rank run under SHIMKIT_STRICT and return the `EmptyShardError` it got, if any."""

    def strict(rank):
        os.environ["SHIMKIT_STRICT"] = "1"
        try:
            function(rank)
        except shimkit.EmptyShardError as error:
            return error
        except RuntimeError:  # Its peer has gone.
            return None

    return strict


@contextlib.contextmanager
def fast_clock(factor=200):
    """Speed up the guards' clock, so that a second of a test stands for minutes."""
    start = time.monotonic()
    clock = mock.Mock(sleep=time.sleep, monotonic=lambda: (time.monotonic() - start) * factor)
    with mock.patch("shimkit._shards.peers.time", clock):
        yield


@contextlib.contextmanager
def without_timers():
    """Stop the watchdog, and let no wait run out. A job that would wait for either now hangs."""
    with (
        mock.patch("shimkit._shards.watchdog._TICK", 3600),
        mock.patch("shimkit._shards.peers._SILENT_FOR", 3600),
    ):
        yield


def torchrun(test_file, function, *options):
    """Run `function(rank)` of a test file under the real launcher. Return its status and output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    with subprocess.Popen(
        [*launcher, *options, "-m", __name__, test_file, function],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=180)
        finally:
            with contextlib.suppress(OSError):
                job.terminate()  # torchrun passes this on to its ranks.
    return job.returncode, output


def assert_torchrun_fails(test_file, function, message):
    status, output = torchrun(test_file, function)
    assert status != 0
    assert f"EmptyShardError: {message}" in output, output
    return output


if __name__ == "__main__":
    runpy.run_path(sys.argv[1])[sys.argv[2]](int(os.environ["RANK"]))
