"""Runs a function on several real Gloo ranks, for the reproducers and the tests."""

import contextlib
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple


class Outcome(NamedTuple):
    """How one rank ended. `value` is its result, its exception's message, or its exit status."""

    kind: Literal["returned", "raised", "died", "hung"]
    value: Any = None
    error: str = ""  # The exception's class name.
    traceback: str = ""


def run_ranks(
    function: Callable[[int], Any], world_size: int = 2, deadline: float = 120
) -> list[Outcome]:
    """Call `function(rank)` in forked processes that share a process group.

    Import the libraries first, so that the ranks need not. As under a launcher, the group's store
    outlives any rank. Ranks still running after `deadline` seconds are killed.
    """
    import torch.distributed  # noqa: F401

    with tempfile.TemporaryDirectory(prefix="shimkit-ranks-") as scratch:
        context = multiprocessing.get_context("fork")
        processes = [
            context.Process(target=_rank_main, args=(function, rank, world_size, Path(scratch)))
            for rank in range(world_size)
        ]
        end = time.monotonic() + deadline
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(0, end - time.monotonic()))
            return [
                _outcome(Path(scratch, str(rank)), p.exitcode) for rank, p in enumerate(processes)
            ]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()


def results_of(outcomes: list[Outcome]) -> list[Any]:
    """Return what each rank returned, or raise with the story of those that did not."""
    if failed := [outcome for outcome in outcomes if outcome.kind != "returned"]:
        raise RuntimeError("\n".join(each.traceback or f"a rank {each.kind}" for each in failed))
    return [outcome.value for outcome in outcomes]


def _rank_main(function: Callable[[int], Any], rank: int, world_size: int, scratch: Path) -> None:
    import torch.distributed

    os.environ.update(
        dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        | dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
        | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    )
    try:
        torch.distributed.init_process_group(
            "gloo",
            init_method=(scratch / "store").as_uri(),
            rank=rank,
            world_size=world_size,
            timeout=timedelta(minutes=10),
        )
        torch.distributed.barrier()  # A rank that ended at once could fail a peer's connecting.
        report = pickle.dumps(Outcome("returned", function(rank)))
    except BaseException as error:  # noqa: BLE001 - how the rank ended is the result
        raised = Outcome("raised", str(error), type(error).__name__, traceback.format_exc())
        report = pickle.dumps(raised)
    (scratch / f"{rank}.partial").write_bytes(report)
    (scratch / f"{rank}.partial").rename(scratch / str(rank))
    for child in multiprocessing.active_children():
        with contextlib.suppress(OSError):
            child.kill()
    os._exit(0)  # Tearing the group down would wait for peers that may be stuck.


def _outcome(report: Path, exit_code: int | None) -> Outcome:
    if report.exists():
        outcome: Outcome = pickle.loads(report.read_bytes())
        return outcome
    return Outcome("hung") if exit_code is None else Outcome("died", exit_code)
