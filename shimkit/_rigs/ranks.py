"""Runs a function on several real Gloo ranks, for the reproducers and the tests."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import re
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple

_TICK = 0.05
_STUCK_TICKS = 12
# The files of torch in which a rank waits for a collective.
_WAITING_IN = ("distributed_c10d.py", "distributed.py", "graph.py", "_ops.py")


class Outcome(NamedTuple):
    """How one rank ended. `value` is its result, its exception's message, or its exit status."""

    kind: Literal["returned", "raised", "died", "hung"]
    value: Any = None
    error: str = ""  # The exception's class name.
    traceback: str = ""


def run_ranks(
    function: Callable[[int], Any],
    world_size: int = 2,
    deadline: float = 120,
    *,
    until_stuck: bool = False,
    until: Callable[[], bool] = lambda: False,
    backend: str = "gloo",
    timeout: float = 600,
) -> list[Outcome]:
    """Call `function(rank)` in forked processes that share a process group.

    Import the libraries first, so that the ranks need not. As under a launcher, the group's store
    outlives any rank. Ranks still running after `deadline` seconds are killed, and count as hung.
    So are they once `until()` is true, or with `until_stuck`, once all stand still in collectives.
    `backend` and `timeout` are the process group's.
    """
    import torch.distributed  # noqa: F401

    with tempfile.TemporaryDirectory(prefix="shimkit-ranks-") as scratch:
        context = multiprocessing.get_context("fork")
        job = _with_stuck_mark(function, Path(scratch)) if until_stuck else function
        processes = [
            context.Process(
                target=_rank_main, args=(job, rank, world_size, Path(scratch), backend, timeout)
            )
            for rank in range(world_size)
        ]
        end = time.monotonic() + deadline
        try:
            for process in processes:
                process.start()
            stuck_ticks = 0
            while time.monotonic() < end and stuck_ticks < _STUCK_TICKS / 2 and not until():
                running = [rank for rank, process in enumerate(processes) if process.is_alive()]
                if not running:
                    break
                are_stuck = all(Path(scratch, f"{rank}.stuck").exists() for rank in running)
                stuck_ticks = stuck_ticks + 1 if are_stuck else 0
                processes[running[0]].join(_TICK)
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


def is_stranded(outcomes: list[Outcome]) -> bool:
    """Say whether the job hung, or died of Gloo's complaint about a lost or mismatched peer."""
    errors = [outcome.value.lower() for outcome in outcomes if outcome.kind == "raised"]
    has_finished = all(outcome.kind == "returned" for outcome in outcomes)
    return not has_finished and all("gloo" in error for error in errors)


def _with_stuck_mark(function: Callable[[int], Any], scratch: Path) -> Callable[[int], Any]:
    """Keep a file in `scratch` while the rank waits in one and the same collective."""

    def watch(mark: Path, thread: int) -> None:
        import torch

        groups: Any = torch.distributed.distributed_c10d._world.pg_names
        previous, ticks = None, 0
        while True:
            time.sleep(_TICK)
            file, line = _where_is(thread)
            backends = [group._get_backend(torch.device("cpu")) for group in tuple(groups)]
            counts = [backend._get_sequence_number_for_group() for backend in backends]
            position = (file, line, counts)
            is_waiting = file.endswith(_WAITING_IN)
            previous, ticks = position, ticks + 1 if is_waiting and position == previous else 0
            if ticks == _STUCK_TICKS:
                mark.touch()
            elif not ticks:
                mark.unlink(missing_ok=True)

    def watched(rank: int) -> Any:
        arguments = (scratch / f"{rank}.stuck", threading.get_ident())
        threading.Thread(target=watch, args=arguments, daemon=True).start()
        return function(rank)

    return watched


def _where_is(thread: int) -> tuple[str, str]:
    """Return its file and line. Asking `sys` for the frames can deadlock Python before 3.11.9."""
    with tempfile.TemporaryFile("w+") as dump:
        faulthandler.dump_traceback(dump)
        dump.seek(0)
        found = re.search(rf'Thread 0x0*{thread:x} .*\n  File "(.*)", line (\S+)', dump.read())
    return (found[1], found[2]) if found else ("", "")


def _rank_main(
    function: Callable[[int], Any],
    rank: int,
    world_size: int,
    scratch: Path,
    backend: str,
    timeout: float,
) -> None:
    import torch.distributed

    os.environ.update(
        dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        | dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
        | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    )
    try:
        torch.distributed.init_process_group(
            backend,
            init_method=(scratch / "store").as_uri(),
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=timeout),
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
