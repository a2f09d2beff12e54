"""What the tests of the empty-shard guards share. Run as a module, it is a rank under torchrun."""

import contextlib
import os
import random
import runpy
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import datasets
import torch
import torch._dynamo  # Or each forked rank imports it with its first optimizer.
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node

import shimkit
from shimkit._rigs.ranks import results_of, run_ranks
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
        self.stream = split_dataset_by_node(stream, rank, 2).filter(lambda r: r["shard"] in kept)
        self.set_epoch = self.stream.set_epoch

    def __iter__(self):
        yield from (row(each["shard"]) for each in self.stream)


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


def completed(function):
    return results_of(run_ranks(function))


def unguarded(function, deadline=60):
    with switched(off=["*-empty-shard"]):
        return run_ranks(function, deadline=deadline)


def assert_same_when_unguarded(function):
    def seeded(rank):
        random.seed(0)
        return function(rank)

    assert completed(seeded) == results_of(unguarded(seeded))


def assert_stuck(outcomes):
    """The job neither finished nor said what is wrong. Gloo may abort on mismatched collectives."""
    assert any(outcome.kind != "returned" for outcome in outcomes), outcomes
    for outcome in outcomes:
        assert outcome.kind != "raised" or "gloo" in outcome.value.lower(), outcome.traceback


def assert_reported(outcome, trainer, rank, epoch):
    assert outcome.error == "EmptyShardError", outcome.traceback or outcome
    assert outcome.value.startswith(f"{trainer}: empty shard on rank {rank} of 2 in epoch {epoch}.")
    assert "Likely causes:\n  - " in outcome.value
    assert "Remedies:\n  - " in outcome.value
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


def short_patience(seconds):
    return mock.patch("shimkit._shards.empty_shard.MID_PASS_WAIT", seconds)


def assert_torchrun_fails(test_file, function, message):
    """Run `function(rank)` of a test file under the real launcher."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    with subprocess.Popen(
        [*launcher, "-m", __name__, test_file, function],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=180)
        finally:
            with contextlib.suppress(OSError):
                job.terminate()  # torchrun passes this on to its ranks.
    assert job.returncode != 0
    assert f"EmptyShardError: {message}" in output, output
    return output


if __name__ == "__main__":
    runpy.run_path(sys.argv[1])[sys.argv[2]](int(os.environ["RANK"]))
