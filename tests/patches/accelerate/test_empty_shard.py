import os
import sys
import warnings
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from packaging.version import Version
from torch.utils.data import DataLoader

import shimkit
from shimkit._rigs.ranks import results_of, run_ranks
from support import resume as oracle
from support import resume_accelerate, shard_loops, shards
from support.patches import assert_three_ways, switched
from support.shards import assert_reported, completed, observe, row, unguarded

YIELDS_NONE = Version(accelerate.__version__) < Version("1.9")


class Loop(shard_loops.Loop):
    @property
    def rows_per_batch(self):
        """accelerate deals the rows of a stream out to the ranks."""
        return self.accelerator.num_processes

    def __init__(self, dispatch=False):
        config = DataLoaderConfiguration(dispatch_batches=dispatch)
        self.accelerator = Accelerator(cpu=True, dataloader_config=config)
        self.prepare, self.backward = self.accelerator.prepare, self.accelerator.backward
        model = shards.Net()
        self.model, self.optimizer = self.prepare(model, torch.optim.SGD(model.parameters(), 0.01))

    def stateful(self, rows):
        self.accelerator.dataloader_config.use_stateful_dataloader = True
        loader = self.prepare(DataLoader(rows))
        return loader, loader


class TestShard(shard_loops.LoaderGuardTests):
    name = "accelerate"

    @pytest.fixture
    def make(self):
        return Loop

    def assert_fault(self, job):
        if YIELDS_NONE:
            outcomes = unguarded(job)
            assert any("NoneType" in str(outcome.value) for outcome in outcomes), outcomes
        else:
            super().assert_fault(job)

    def test_all_empty_goes_unnoticed_without_the_guard(self, make):
        if YIELDS_NONE:
            self.assert_fault(shard_loops.training(make, [(0,), (0,)]))
        else:
            super().test_all_empty_goes_unnoticed_without_the_guard(make)


def dispatching():
    return Loop(dispatch=True)


def test_reproducer():
    assert_three_ways("accelerate-empty-shard", affected=True)


@pytest.mark.parametrize(("sizes", "epoch"), [((0,), 0), ((2, 0), 1)])
def test_dispatching_from_an_empty_rank(sizes, epoch):
    job = shard_loops.training(dispatching, [sizes, (2,)])
    for rank, outcome in enumerate(run_ranks(job)):
        assert_reported(outcome, "accelerate", rank, epoch)
        assert "Rank 0 reads for all ranks" in outcome.value
    assert unguarded(job)[0].error == "TypeError"


def test_rank_1_needs_no_data_when_rank_0_dispatches():
    assert completed(shard_loops.training(dispatching, [(2,), (0,)])) == [6, 6]


def test_an_unrelated_crash_of_the_dispatcher_keeps_its_name():
    def job(rank):
        loader = DataLoader([1] * 4, collate_fn=lambda rows: {"x": "text"})
        return list(dispatching().prepare(loader))

    assert run_ranks(job)[0].error == "TypeError"


@pytest.mark.parametrize("kind", ["table", "stream", "dispatched stream"])
def test_skipping_a_whole_epoch(kind):
    def job(rank):
        loop = Loop(dispatch=kind == "dispatched stream")
        loader = loop.prepare(DataLoader([row(1)] * 4)) if kind == "table" else loop.stream(2)
        before = loop.train(loader, 1)
        skipped = loop.train(accelerate.skip_first_batches(loader, 2), 1)
        return before, skipped, loop.train(loader, 1)

    assert completed(job) == [(2, 0, 2)] * 2


def test_training_on_the_rest_of_an_epoch_makes_the_loader_sure():
    def job(rank):
        loop = Loop()
        loader = loop.stream(3, 0 if rank else 3)
        loop.train(loop.accelerator.skip_first_batches(loader, 1), 1)
        loop.train(loader, 1)

    assert observe(job).outcomes[1].error == "EmptyShardError"


def test_a_dispatched_run_is_bit_identical():
    def job(rank):
        loop = dispatching()
        return loop.train(loop.stream(3)), shards.fingerprint(loop.model)

    shards.assert_same_when_unguarded(job)


def test_a_compiled_step_is_not_recompiled_for_each_batch():
    def job(rank):
        loop = Loop()
        loop.backward = torch.compile(loop.backward, backend="eager")
        loader = loop.stream(3, 3, 0 if rank else 3)
        loop.train(loader, 1)
        with torch.compiler.set_stance("fail_on_recompile"):
            loop.train(loader, 2)

    (warning,) = observe(job, until_warned=True).warnings
    assert warning.startswith("accelerate: empty shard on rank 1 of 2 in epoch 2.")


def test_a_whole_step_compiles_as_one_graph():
    def job(rank):
        torch._dynamo.config.trace_autograd_ops = True
        loop, net = Loop(), torch.nn.Linear(1, 1)
        step = torch.compile(
            lambda x: loop.backward(net(x).sum()), backend="aot_eager", fullgraph=True
        )
        for batch in loop.stream(3):
            step(batch["x"])
        return net.bias.grad.item()

    assert completed(job) == [3, 3]


@pytest.mark.parametrize("is_imported_late", [False, True])
def test_the_compiler_sees_nothing_of_the_wrappers_of_collectives(is_imported_late):
    def job(rank):
        if is_imported_late:  # The guard starts before any optimizer has brought it in.
            dynamo = sys.modules.pop("torch._dynamo")
            list(Accelerator(cpu=True).prepare(DataLoader([1, 2])))
            sys.modules["torch._dynamo"] = dynamo
        loop = Loop()

        @torch.compile(backend="eager")
        def meet(x):
            dist.barrier()
            dist.all_reduce(x, async_op=True).wait()
            return x.sin()

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch in loop.stream(4):
                meet(batch["x"])
                loop.step(batch)
        return dict(torch._dynamo.utils.counters["frames"]), [str(w.message) for w in caught]

    assert completed(job) == results_of(unguarded(job))


def test_an_empty_evaluation_shard_is_named():
    def job(rank):
        loop = Loop()
        for batch in loop.stream(0 if rank else 2):
            loop.accelerator.gather_for_metrics(batch["x"])

    (warning,) = observe(job, until_warned=True).warnings
    assert warning.startswith("accelerate: empty shard on rank 1 of 2")


def test_lockstep_makes_all_ranks_sync_their_last_accumulated_batch():
    def job(rank):
        loop, syncs = Loop(), []
        loop.accelerator.gradient_accumulation_steps = 2
        loader = shimkit.lockstep(loop.stream(3 if rank else 6))
        for _ in range(2):
            for batch in loader:
                with loop.accelerator.accumulate(loop.model):
                    loop.step(batch)
                    syncs.append(loop.accelerator.sync_gradients)
        return syncs, loader.iteration, loop.accelerator.gradient_state.in_dataloader

    assert observe(job).results == [([False, True, True] * 2, 2, False)] * 2


@pytest.mark.parametrize("habits", [("set-epoch",), ("after-epoch",)], ids=str)
def test_lockstep_keeps_a_resume_exact(habits, monkeypatch):
    def prepare_in_lockstep(self, model, optimizer, loader, prepare=Accelerator.prepare):
        *others, loader = prepare(self, model, optimizer, loader)
        return *others, shimkit.lockstep(loader)

    monkeypatch.setattr(Accelerator, "prepare", prepare_in_lockstep)
    monkeypatch.setattr(resume_accelerate, "dataset", shards.uneven_stream(oracle.ROWS))
    job = oracle.Job("shuffle", ranks=2, habits=habits)
    with switched(on=["exact-resume"]):
        oracle.assert_resumes(
            resume_accelerate.train,
            job,
            weights=True,
            says=["Uneven shards"],
            may_say=["so this pass is empty"],
        )


def emptied_until_a_restart(rank):
    # Under torchrun's lasting store, Gloo needs keys of its own for each attempt.
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    with mock.patch("shimkit._shards.collectives.Groups.store", return_value=store):
        own_keys = dist.PrefixStore(attempt, store)
        dist.init_process_group("gloo", store=own_keys, rank=rank, world_size=2)
        sizes = [(2,), (2, 0) if attempt == "0" else (2,)]
        print(f"attempt {attempt} took {shard_loops.training(Loop, sizes)(rank)} steps")


def test_torchrun_ends_the_job_and_its_restart_hears_nothing_of_that():
    status, output = shards.torchrun(__file__, "emptied_until_a_restart", "--max-restarts=1")
    assert "EmptyShardError: accelerate: empty shard on rank 1 of 2 in epoch 1" in output, output
    assert (status, output.count("attempt 1 took 6 steps")) == (0, 2), output
