"""How the ranks' positions reach a checkpoint when not all goes well."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist

from shimkit._loaders import exchange
from shimkit._loaders.position import Layout, Position, Stamp, new_entry
from shimkit._rigs.ranks import results_of, run_ranks
from shimkit._state.random_state import capture_random_state, restore_random_state
from support import failed_saves
from support.resume import Job, Launch, start
from support.resume_lightning import Module, train

JOB = Job(ranks=2, max_steps=9)


@pytest.mark.parametrize("code", [failed_saves.FULL, failed_saves.READ_ONLY], ids=os.strerror)
def test_a_failed_save_harms_no_earlier_checkpoint(code, tmp_path):
    from lightning.pytorch.plugins import TorchCheckpointIO

    class Direct(TorchCheckpointIO):  # Lightning's own goes by way of a temporary file.
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            torch.save(checkpoint, path)

    def fit(job, launch):
        return train(job, launch, plugins=[Direct()])

    failed_saves.assert_a_failed_save_harms_nothing(fit, Job(), tmp_path, code)


class Requeued(Module):
    """Does as Lightning does on Slurm's signal, while rank 1 waits in a gradient sync."""

    def training_step(self, batch):
        if self.global_step == 3 and not self.global_rank:
            path = self.launch.path(3)
            signal.signal(signal.SIGUSR1, lambda *_: self.trainer.save_checkpoint(path))
            threading.Thread(target=self.exit_once_written, args=[path], daemon=True).start()
            signal.raise_signal(signal.SIGUSR1)
        return super().training_step(batch)

    def exit_once_written(self, path):
        while not path.exists():
            threading.Event().wait(0.05)
        threading.Event().wait(0.5)
        os._exit(0)


def test_a_save_in_a_signal_handler_does_not_wait_for_a_peer(tmp_path):
    launch = Launch(tmp_path)
    outcomes = run_ranks(lambda rank: train(JOB, launch, kind=Requeued), deadline=50)
    assert outcomes[0].kind == "died"
    whole, _ = start(train, JOB, launch)
    rest, _ = start(train, JOB, Launch(tmp_path, launch.path(3)))
    assert [trace.batches for trace in rest] == [trace.since(3) for trace in whole]


def test_a_store_that_outlives_a_restart_brings_no_old_position():
    def attempt(number, rank, rows):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(number)
        exchange._connections[dist.group.WORLD].store = None  # As in a new process.
        stamp = Stamp(attempt=exchange.attempt(), save=1)
        entries = {0: new_entry(stamp, Layout(2, 0, 1), [Position(rank, rank, rows=rows)])}
        exchange.Mailbox(rank, 2).deliver(entries)
        return {key: each["rows"] for key, each in entries[0]["positions"].items()}

    def job(rank):
        if rank:
            attempt(0, rank, rows=3)  # Then it is killed, before rank 0 has begun to save.
        dist.barrier()
        return attempt(1, rank, rows=7) if not rank else None

    assert results_of(run_ranks(job))[0] == {"0": 7}


def test_any_accelerators_generator_is_saved(monkeypatch):
    """A CPU generator stands in for that of an XPU."""
    generator, device = torch.Generator(), torch.device("xpu", 0)
    monkeypatch.setattr(torch.xpu, "get_rng_state", lambda _: generator.get_state())
    monkeypatch.setattr(torch.xpu, "set_rng_state", lambda state, _: generator.set_state(state))
    saved, draw = capture_random_state(device), torch.rand(1, generator=generator)
    restore_random_state(saved, device)
    assert torch.rand(1, generator=generator) == draw
