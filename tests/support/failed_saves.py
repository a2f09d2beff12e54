"""Saves that go wrong: no earlier checkpoint is harmed, and nothing resumes at a wrong row."""

import builtins
import contextlib
import errno
import os
import shutil
from unittest import mock

import torch

from support.patches import switched
from support.resume import Launch, on_ranks, start

FULL, READ_ONLY = errno.ENOSPC, errno.EROFS


@contextlib.contextmanager
def failing_writes(folder, code, part=""):
    """Stands in for the file system, which a test can neither fill nor mount."""
    save, open_file = torch.save, builtins.open

    def check(path):
        path = str(getattr(path, "path", path))
        if path.startswith(str(folder)) and part in os.path.basename(path):
            if code == FULL:
                with open_file(path, "wb") as file:
                    file.write(b"PK\3\4")
            raise OSError(code, os.strerror(code), path)

    def failing_save(content, path, *args, **kwargs):
        check(path)
        return save(content, path, *args, **kwargs)

    def failing_open(path, mode="r", *args, **kwargs):
        if "w" in mode:
            check(path)
        return open_file(path, mode, *args, **kwargs)

    with mock.patch("torch.save", failing_save), mock.patch("builtins.open", failing_open):
        yield


def contents(path):
    return {each: each.read_bytes() for each in [path, *path.rglob("*")] if each.is_file()}


def assert_resumes_at(train, job, checkpoint, step, whole):
    rest, said = start(train, job, Launch(checkpoint.parent / "rest", checkpoint))
    assert [trace.batches for trace in rest] == [trace.since(step) for trace in whole]
    return said


def assert_a_failed_save_harms_nothing(train, job, folder, code):
    """The second save fails, with the error that it has without shimkit."""
    job, launch = job.but(max_steps=12), Launch(folder, save_at=(4,))
    whole, _ = start(train, job, launch)
    before, again = contents(launch.path(4)), Launch(folder, launch.path(4), save_at=(8,))

    def fail():
        with failing_writes(launch.path(8), code):
            try:
                train(job, again)
            except OSError as error:
                return error.errno

    assert on_ranks(job, fail)[0] == [code]
    assert contents(launch.path(4)) == before
    assert_resumes_at(train, job, launch.path(4), 4, whole)


def assert_goes_on_without_our_files(train, job, folder):
    """The disk fills up at our files alone. The job goes on, and so does a resume."""
    job, launch = job.but(max_steps=12), Launch(folder, save_at=(4,))

    def fill():
        with failing_writes(folder, FULL, "shimkit"):
            return train(job, launch)

    whole, said = on_ranks(job, fill)
    assert any("No space left" in each for each in said)
    assert not list(folder.rglob("shimkit*"))
    assert_resumes_at(train, job, launch.path(4), 4, whole)


def assert_stale_files_do_not_count(train, job, folder):
    """A kill between upstream's files and ours, in either order, over an earlier save."""
    job, launch = job.but(max_steps=12), Launch(folder / "on", save_at=(4, 8))
    whole, _ = start(train, job, launch)
    for source, target in ((4, 8), (8, 4)):
        mixed = shutil.copytree(launch.path(target), folder / f"mixed-{target}")
        for ours in launch.path(source).glob("shimkit*"):
            shutil.copy(ours, mixed)
        assert_resumes_at(train, job, mixed, target, whole)
    with switched(off=["all"]):  # Another job saves over them, without shimkit.
        other = job.but(ranks=1, batch_size=3, habits=(*job.habits, "unseeded"))
        start(train, other, launch)
        theirs, _ = start(train, other, Launch(folder / "off", launch.path(4)))
    assert list(launch.path(4).glob("shimkit*"))
    assert_resumes_at(train, other, launch.path(4), 4, theirs)
