"""On datasets 5.0.0, an import in the parent alone cures the restart in its children."""

import socket
import sys
from pathlib import Path

import datasets
import pytest

from support.processes import run

CURED, RESTARTED = "[6, 7, 8]", "[0, 1, 2]"
JOB = """
import itertools, os, pathlib

def resume_twice():
    import datasets
    state = None
    for _ in range(3):
        stream = datasets.Dataset.from_dict({"i": range(24)}).to_iterable_dataset()
        stream.load_state_dict(state)
        rows = [row["i"] for row in itertools.islice(stream, 3)]
        state = stream.state_dict()
    return rows

if __name__ == "__main__":
    pathlib.Path("rank" + os.environ.get("RANK", "0")).write_text(str(resume_twice()))
"""
LOADER_JOB = """
import itertools, sys

def main():
    import shimkit, datasets
    from torchdata.stateful_dataloader import StatefulDataLoader
    state = {}
    for _ in range(3):
        stream = datasets.Dataset.from_dict({"i": range(24)}).to_iterable_dataset()
        loader = StatefulDataLoader(stream, num_workers=1, multiprocessing_context=sys.argv[1])
        loader.load_state_dict(state)
        rows = [int(row["i"]) for row in itertools.islice(loader, 3)]
        state = loader.state_dict()
    print(rows)

if __name__ == "__main__":
    import multiprocessing
    multiprocessing.set_forkserver_preload(["datasets", "torchdata.stateful_dataloader"])
    main()
"""
PARENT = "import shimkit, subprocess, sys; {}; subprocess.run(sys.argv[1:], check=True)"


@pytest.fixture(autouse=True)
def _job():
    assert datasets.__version__ == "5.0.0"
    Path("job.py").write_text(JOB)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun():
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    return [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", *address, "job.py"]


def results():
    return [path.read_text() for path in sorted(Path().glob("rank*"))]


@pytest.mark.parametrize(("call", "rows"), [("pass", CURED), ("shimkit.disable('all')", RESTARTED)])
def test_subprocess(call, rows):
    run(sys.executable, "-c", PARENT.format(call), sys.executable, "job.py")
    assert results() == [rows]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_dataloader_workers(method):
    Path("job.py").write_text(LOADER_JOB)
    assert run(sys.executable, "job.py", method).stdout.strip() == CURED


def test_torchrun_below_an_import():
    run(sys.executable, "-c", PARENT.format("pass"), *torchrun())
    assert results() == [CURED] * 2


def test_torchrun_below_shimkit_run():
    run(sys.executable, "-m", "shimkit", "run", *torchrun())
    assert results() == [CURED] * 2


def test_accelerate_launch():
    launch = [Path(sys.executable).with_name("accelerate"), "launch", "--cpu", "job.py"]
    run(sys.executable, "-c", PARENT.format("pass"), *launch)
    assert results() == [CURED]
