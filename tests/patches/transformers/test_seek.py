"""Where `Trainer` seeks, where it says why it cannot, and what users do around a resume."""

import json
import math
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers import Trainer, TrainerCallback

import shimkit
from shimkit.patches.transformers._adapter import decode
from support.docs import assert_examples_run
from support.resume import ROWS, Job, Launch, Stateful, on_ranks
from support.resume_transformers import train

SHORT = Job(dispatch=True)
LONG = Job("stateful", batch_size=1)  # 51 steps, all in the first epoch.
POSITION = "shimkit_position_0.pt"


@pytest.fixture(autouse=True)
def _exact_resume():
    shimkit.enable("exact-resume")


def resume(folder, job=SHORT, *, step=40, data=None, damage=None, weights=True, **options):
    """Check a resume against the uninterrupted job, and return the warnings."""
    first = Launch(folder / "first", save_at=(step,))

    def both():
        whole = train(job, first, data=data and data(), **options)
        if damage:
            damage(first.path(step))
        rest = train(
            job, Launch(folder / "rest", first.path(step)), data=data and data(), **options
        )
        assert rest.batches == whole.since(step)
        assert rest.weights == whole.weights or not weights

    return on_ranks(job, both)[1]


class Counting(Stateful):
    def __iter__(self):
        for row in super().__iter__():
            with open("rows-read", "a") as log:  # Workers and copies read too.
                print(row["row"], file=log)
            yield row


@pytest.mark.parametrize("workers", [0, 2])
def test_a_seek_reads_no_early_row(tmp_path, workers):
    log = tmp_path / "rows-read"
    job = LONG.but(workers=workers)
    assert resume(tmp_path, job, step=48, data=Counting, damage=lambda _: log.unlink()) == []
    assert min(map(int, log.read_text().split())) >= 32


class Forgetful(Stateful):
    def state_dict(self):
        return {"done": self.done // 10 * 10}


class Broken(Stateful):
    def state_dict(self):
        raise NotImplementedError


class Offset(Stateful):
    start = 0

    def __iter__(self):
        self.done = self.start
        return super().__iter__()

    def load_state_dict(self, state):
        self.start = state["done"]


class Sized(Stateful):
    def __len__(self):
        return ROWS


def cut_short(checkpoint):
    (checkpoint / POSITION).write_bytes((checkpoint / POSITION).read_bytes()[:200])


def from_the_future(checkpoint):
    torch.save(torch.load(checkpoint / POSITION) | {"format": 3}, checkpoint / POSITION)


@pytest.mark.parametrize(
    ("why", "options"),
    [
        ("has no state_dict", {"job": Job("stateless")}),
        ("state is incomplete", {"job": LONG, "step": 48, "data": Forgetful}),
        ("begin later epochs at", {"job": LONG, "step": 48, "data": Offset}),
        ("state cannot be saved", {"job": LONG, "step": 48, "data": Broken}),
        ("is missing", {"damage": lambda checkpoint: (checkpoint / POSITION).unlink()}),
        ("is damaged", {"damage": cut_short}),
        ("Upgrade shimkit", {"damage": from_the_future}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_says_why_it_replays_and_is_still_exact(tmp_path, why, options):
    (warning,) = resume(tmp_path, **options)
    assert why in warning


def test_without_torchdata(tmp_path):
    with mock.patch.dict("sys.modules", torchdata=None):
        assert resume(tmp_path, LONG, step=48) == []


def test_all_ranks_replay_if_one_has_to(tmp_path):
    def lose_rank_one(checkpoint):
        if torch.distributed.get_rank() == 1:
            (checkpoint / "shimkit_position_1.pt").unlink()
        torch.distributed.barrier()

    (warning,) = resume(tmp_path, Job(ranks=2), damage=lose_rank_one)
    assert "on rank 1" in warning


def test_an_inexact_shuffle_is_caught(tmp_path):
    shimkit.disable("datasets-exact-shuffle")
    said = resume(tmp_path, Job("shuffle", batch_size=1), step=48)
    assert any("not those that were trained on" in each for each in said), said


def test_a_stream_with_a_length(tmp_path):
    assert resume(tmp_path, data=Sized) == []


def test_save_only_model(tmp_path):
    assert resume(tmp_path, weights=False, save_only_model=True) == []


@pytest.mark.parametrize("saves", ["epoch", "no"])
def test_at_the_end_of_an_epoch_with_an_evaluation(tmp_path, saves):
    launch = Launch(tmp_path / "first", save_at=() if saves == "epoch" else (24,))
    options = {"save_strategy": saves, "eval_strategy": "epoch"}

    def both():
        whole = train(SHORT, launch, **options)
        rest = train(SHORT, Launch(tmp_path / "rest", launch.path(24)), **options)
        assert rest == (whole.since(24), whole.weights)

    assert on_ranks(SHORT, both)[1] == []


def test_a_half_written_checkpoint_under_save_total_limit(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 20, "save_total_limit": 2}

    def both():
        whole = train(SHORT, Launch(tmp_path), **options)
        kept = sorted(path.name for path in tmp_path.glob("checkpoint-*"))
        assert kept == ["checkpoint-40", "checkpoint-51"]
        (tmp_path / "checkpoint-51" / "trainer_state.json").write_text('{"epo')
        assert train(SHORT, Launch(tmp_path, True), **options) == (whole.since(40), whole.weights)

    (warning,) = on_ranks(SHORT, both)[1]
    assert "checkpoint-51 is not whole" in warning


def test_a_callback_that_reads_the_training_data(tmp_path):
    class Peek(TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **kwargs):
            if state.global_step == 25:
                with torch.random.fork_rng():
                    next(iter(train_dataloader.dataset))

    resume(tmp_path, callbacks=[Peek()])


def test_a_loader_that_accelerate_has_not_prepared(tmp_path):
    class Bare(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, batch_size=4)

    (warning,) = resume(tmp_path, kind=Bare)
    assert "has not prepared" in warning


def test_ignore_data_skip_starts_the_data_over(tmp_path):
    def both():
        whole = train(SHORT, first := Launch(tmp_path, save_at=(40,)))
        rest = train(SHORT, Launch(tmp_path / "rest", first.path(40)), ignore_data_skip=True)
        assert rest.batches[0] == (40, whole.batches[0][1])

    assert on_ranks(SHORT, both)[1] == []


@pytest.mark.parametrize("finished_at", [10, 40])
def test_extending_a_finished_run_that_was_saved_without_shimkit(tmp_path, finished_at):
    first = Launch(tmp_path, save_at=(finished_at,))

    def shorter():
        shimkit.disable("all")
        train(SHORT, first, max_steps=finished_at)

    def longer():
        whole = train(SHORT, Launch(tmp_path / "whole", save_at=(50,)))
        rest = train(SHORT, Launch(tmp_path / "rest", first.path(finished_at), save_at=(50,)))
        assert rest.batches == whole.since(finished_at)
        states = [
            tmp_path / name / "checkpoint-50/trainer_state.json" for name in ("whole", "rest")
        ]
        assert len({json.loads(path.read_text())["epoch"] for path in states}) == 1

    on_ranks(SHORT, shorter)
    on_ranks(SHORT, longer)


@given(st.integers(0, 100_000), st.integers(2, 10**8), st.integers(1, 64), st.data())
def test_the_epoch_decodes_after_millions_of_steps(epoch, max_steps, accumulation, data):
    length = max_steps * accumulation
    batches = data.draw(st.integers(1, length - 1))
    step = min(epoch + math.ceil(batches / accumulation), max_steps)
    assert decode(epoch + batches / length, length, step >= max_steps) == (epoch, batches)


def test_an_epoch_that_someone_else_wrote_is_left_alone():
    assert decode(1.234, 20, False) is None


@pytest.mark.skipif(transformers.__version__ != "5.27.1", reason="the loss shown is that release's")
def test_the_manual():
    assert_examples_run("docs/resume.md")
