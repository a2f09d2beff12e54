import copy
import os
import pickle
import random
import time
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainerCallback

from shimkit._rigs.ranks import results_of, run_ranks
from support import resume as oracle
from support import resume_transformers, shards
from support.patches import assert_three_ways, switched
from support.shards import Net, Passes, assert_reported, completed, observe, row, unguarded

NAME = "transformers Trainer"
EVEN = "transformers-even-epochs"
RELEASE = Version(transformers.__version__)


def stream(*batches, **options):
    """accelerate gives each rank every nth row of its stream."""
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 2
    return Passes(*(ranks * each for each in batches), **options)


def trainer_for(
    rows, kind=Trainer, *, dispatch=False, model=None, callbacks=None, evaluation=None, **options
):
    defaults = {"max_steps": 6, "per_device_train_batch_size": 1, "save_strategy": "no"}
    arguments = Seq2SeqTrainingArguments(
        "out",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        learning_rate=0.1,
        accelerator_config={"dispatch_batches": dispatch},
        **defaults | options,
    )
    evaluation = [row(1) | {"labels": 1}] * 4 if evaluation is None else evaluation
    return kind(
        model or Net(), arguments, train_dataset=rows, eval_dataset=evaluation, callbacks=callbacks
    )


def train(rows, kind=Trainer, *, resume=None, **options):
    trainer = trainer_for(rows, kind, **options)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model("final")
    return trainer.state.global_step


def saved():
    return sorted(str(path.parent) for path in Path().rglob("model.safetensors"))


@pytest.mark.filterwarnings("ignore::shimkit.ShimkitWarning")
@pytest.mark.parametrize("patch", ["transformers-empty-shard", EVEN])
def test_reproducer(patch):
    assert_three_ways(patch, affected=True)


class Labelled(Passes):
    def __iter__(self):
        return (each | {"labels": torch.ones(2).long()} for each in super().__iter__())


class Counting(Net):
    """Like a language model, it makes the trainer count the tokens of all ranks in each step."""

    def forward(self, x, labels=None, **loss_options):
        return super().forward(x)


@pytest.mark.parametrize("empty", [0, 1])
def test_one_empty_rank(empty):
    def job(rank, **options):
        return train(Labelled(0 if rank == empty else 12), model=Counting(), **options)

    assert_reported(run_ranks(lambda rank: job(rank, save_strategy="epoch"))[empty], NAME, empty, 0)
    assert saved() == []
    outcomes = unguarded(job)
    if Version("4.57") <= RELEASE:
        # The peer's token count happens to pair with the last collective of the empty rank.
        assert outcomes[empty][:2] == ("returned", 0)
        assert saved() == (["final"] if empty == 0 else [])
    shards.assert_stuck(outcomes)


@pytest.mark.parametrize("rows", [stream(0), [row(1)] * 3], ids=["stream", "3 rows, drop_last"])
def test_all_ranks_empty(rows):
    def job(rank):
        return train(rows, per_device_train_batch_size=2, dataloader_drop_last=True)

    for rank, outcome in enumerate(run_ranks(job)):
        assert_reported(outcome, NAME, rank, 0)
    assert saved() == []
    assert results_of(unguarded(job)) == [0, 0]
    assert saved() == ["final"]


@pytest.mark.parametrize("when", ["from the start", "at a rollover"])
def test_a_filtered_stream(when):
    kept = shards.deals()[when]
    empty, epoch = shards.first_empty(kept)

    def job(rank):
        return train(shards.Dealt(rank, kept), max_steps=40)

    assert_reported(observe(job).outcomes[empty], NAME, empty, epoch)
    assert saved() == []
    shards.assert_stuck(unguarded(job))


class OwnBatches(Trainer):
    def get_batch_samples(self, epoch_iterator, num_batches, *device):
        return [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)], None


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset)


def rows_for(kind, *batches, **options):
    return (Passes if kind is OwnLoader else stream)(*batches, **options)


def emptied_later(rank, kind=Trainer, **options):
    return train(stream(2, 0 if rank else 2), kind, **options)


@pytest.mark.parametrize("kind", [Seq2SeqTrainer, OwnBatches])
def test_subclasses_inherit_the_guard(kind):
    outcome = observe(lambda rank: emptied_later(rank, kind)).outcomes[1]
    assert_reported(outcome, NAME, 1, 1)
    assert "Rank 0 still has data" in outcome.value
    assert completed(lambda rank: train(stream(2), kind)) == [6, 6]


def test_a_peer_that_waits_in_the_token_count_has_spoken_first():
    def job(rank):
        rows = Labelled(4, 0 if rank else 4)
        return train(rows, model=Counting())

    assert "Rank 0 still has data" in observe(job).outcomes[1].value


def test_a_one_shot_stream_that_ends_early_on_one_rank():
    outcome = observe(lambda rank: train(stream(2 if rank else 6, 0))).outcomes[1]
    assert_reported(outcome, NAME, 1, 1)
    assert "transformers-even-epochs" in outcome.value


UNEVEN = {
    "evaluating": (Trainer, {"eval_strategy": "epoch"}),
    "saving": (Trainer, {"save_strategy": "epoch"}),
    "logging": (Trainer, {"logging_strategy": "epoch"}),
    "accumulating": (Trainer, {"logging_strategy": "epoch", "gradient_accumulation_steps": 2}),
    "own loader": (OwnLoader, {"save_strategy": "epoch"}),
    "own batching": (OwnBatches, {"eval_strategy": "epoch"}),
}


def uneven(case):
    """Three files give the ranks 12, 12 and 6 batches."""
    kind, options = UNEVEN[case]
    return lambda rank: train(rows_for(kind, 6 if rank == 2 else 12), kind, max_steps=12, **options)


@pytest.mark.parametrize("case", UNEVEN)
def test_the_rank_that_runs_out_raises(case):
    outcome = observe(uneven(case), 3).outcomes[2]
    assert_reported(outcome, NAME, 2, 0, "uneven", ranks=3)
    step = 3 if case == "accumulating" else 6
    assert f"rank 2: at step {step}; last ran out at step {step}, in epoch 0" in outcome.value
    assert "SHIMKIT_ENABLE=transformers-even-epochs" in outcome.value
    assert "final" not in saved()


@pytest.mark.parametrize("case", UNEVEN)
def test_even_epochs_finishes_the_job(case):
    with switched(on=[EVEN]):
        seen = observe(uneven(case), 3)
    assert seen.results == [12] * 3
    (warning,) = seen.warnings
    assert "rank 2 ran out after 6 batches" in warning


def test_the_uneven_job_hangs_without_the_guard():
    shards.assert_stuck(unguarded(uneven("evaluating"), ranks=3))


def by_epochs(rank):
    trainer = trainer_for([row(1)] * (3 if rank else 5), OwnLoader, max_steps=-1)
    trainer.train()
    return trainer.state.global_step, [each.tolist() for each in trainer.model.parameters()]


def test_loaders_of_different_lengths():
    assert_reported(observe(by_epochs).outcomes[1], NAME, 1, 2, "uneven")
    with switched(on=[EVEN]):
        seen = observe(by_epochs)
    assert seen.results[0][0] == 9
    assert seen.results[0] == seen.results[1], "the ranks followed different learning rates"
    assert "at least 2 more" in seen.warnings[0]


def drifting(rank):
    return train(stream(2 if rank else 4), max_steps=12)


def test_ranks_that_drift_get_one_warning():
    shards.assert_drift_gets_one_warning(drifting, NAME, steps=12)


def random_job(seed):
    generator = random.Random(seed)
    sizes, kind = (
        shards.random_passes(generator),
        generator.choice([Trainer, OwnBatches, OwnLoader]),
    )
    options = {"gradient_accumulation_steps": generator.choice([1, 1, 2]), "max_steps": 7}
    if by_epoch := generator.choice(["", "", "eval", "save", "logging"]):
        options[f"{by_epoch}_strategy"] = "epoch"
    return lambda rank: train(rows_for(kind, *sizes[rank]), kind, **options)


@pytest.mark.parametrize("seed", range(10))
def test_random_jobs_follow_the_rule(seed):
    shards.assert_follows_the_rule(random_job(seed), must_raise=True)


@pytest.mark.parametrize(("batches", "fault"), [(0, "empty"), (1, "uneven")])
@pytest.mark.parametrize("call", ["train", "evaluate"])
def test_an_evaluation_shard_that_strands_its_peer(call, batches, fault):
    def job(rank):
        time.sleep(0 if rank else 0.3)
        options = {"eval_strategy": "steps", "eval_steps": 2}
        rows = Labelled(2 * (batches if rank else 3))
        trainer = trainer_for(stream(3), evaluation=rows, per_device_eval_batch_size=1, **options)
        getattr(trainer, call)()

    outcome = observe(job).outcomes[1]
    assert_reported(outcome, NAME, 1, 0, fault)
    assert "Its evaluation" in outcome.value


def test_ranks_may_meet_from_different_callbacks():
    class Meet(TrainerCallback):
        def on_epoch_end(self, args, state, control, **kwargs):
            if args.process_index == 0 and state.global_step == 3:
                torch.distributed.barrier()

        def on_step_begin(self, args, state, control, **kwargs):
            if args.process_index == 1 and state.global_step == 3:
                torch.distributed.barrier()

    with shards.without_timers():
        assert observe(lambda rank: train(stream(3), callbacks=[Meet()])).results == [6, 6]


@pytest.mark.parametrize("drifts", [False, True])
def test_send_and_recv_make_no_rank_wait(drifts):
    class Collect(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            shards.collect_on_rank_0()

    def job(rank):
        options = {} if drifts else {"eval_strategy": "epoch"}
        return train(stream(3 if drifts and rank else 2), callbacks=[Collect()], **options)

    with shards.without_timers():
        assert observe(job, 3).results == [6] * 3


def test_dispatching_from_an_empty_rank_gives_one_report():
    for rank, outcome in enumerate(run_ranks(lambda rank: train(stream(rank), dispatch=True))):
        assert_reported(outcome, f"accelerate (under {NAME})", rank, 0)


def test_the_loader_guard_leaves_the_report_to_the_trainer_even_when_strict():
    errors = completed(shards.strictly(lambda rank: train(stream(0))))
    assert [str(error).partition(":")[0] for error in errors] == [NAME, NAME]


VALID = {
    "tiny shards": (lambda rank: train(stream(1)), 6),
    "one row in all": (lambda rank: train([row(1)]), 6),
    "one-shot": (lambda rank: train(stream(3, 0)), 3),
    "one-shot, from different epochs": (
        lambda rank: train(stream(2, 2, 0) if rank else stream(4, 0)),
        4,
    ),
    "rank 0 dispatches": (lambda rank: train(stream(0 if rank else 3), dispatch=True), 6),
}


@pytest.mark.parametrize("case", VALID)
def test_valid_runs_complete(case):
    job, steps = VALID[case]
    with shards.without_timers():
        seen = observe(job)
    assert seen.results == [steps, steps]
    assert len(seen.warnings) == ("different epochs" in case)


def test_a_one_shot_stream_may_end_inside_an_accumulation():
    def job(rank):
        return train(stream(5, 0), gradient_accumulation_steps=2)

    assert completed(job) == results_of(unguarded(job))


@pytest.mark.parametrize("kind", [Trainer, OwnBatches, OwnLoader])
def test_a_slow_peer_is_waited_for(kind):
    class SlowLastStep(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            time.sleep(0.5 if state.global_step == 3 and args.process_index == 0 else 0)

    def job(rank):
        return train(
            rows_for(kind, 3, 0, pause_when_empty=0.3 - 0.3 * rank),
            kind,
            callbacks=[SlowLastStep()],
        )

    with shards.fast_clock():
        assert completed(job) == [3, 3]


def test_an_empty_evaluation_is_left_alone():
    def job(rank):
        os.environ["SHIMKIT_STRICT"] = "1"
        trainer = trainer_for(stream(3))
        trainer.evaluate(stream(0))

        class Evaluate(TrainerCallback):
            def on_epoch_end(self, *args, **kwargs):
                trainer.evaluate(stream(0))

        trainer.add_callback(Evaluate())
        return trainer.train().global_step

    assert completed(job) == [6, 6]


@pytest.fixture
def _as_upstream_resumes():
    with switched(off=["transformers-replay", "transformers-resume-epoch"]):
        yield


def checkpoint_at(step, rows, **options):
    completed(lambda rank: train(rows, save_strategy="steps", save_steps=step, **options))
    # Old releases cannot load these files of theirs on several CPU ranks, or on a current torch.
    for pattern, loads_from in [("optimizer.pt", "5.1"), ("rng_state*", "4.49")]:
        if Version(loads_from) > RELEASE:
            for path in Path(f"out/checkpoint-{step}").glob(pattern):
                path.unlink()
    return f"out/checkpoint-{step}"


@pytest.mark.parametrize("step", [3, 4], ids=["end of epoch", "mid-epoch"])
@pytest.mark.parametrize("rows", [stream(3), [row(i) for i in range(6)]], ids=["stream", "table"])
@pytest.mark.usefixtures("_as_upstream_resumes")
def test_a_resumed_run_is_bit_identical(rows, step):
    checkpoint = checkpoint_at(step, rows)

    def job(rank):
        trainer = trainer_for(rows)
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer.state.global_step, shards.fingerprint(trainer.model)

    # Old releases stop when a resume skips a whole stream, and the guard says so.
    on, off = completed(shards.with_warnings(job)), results_of(unguarded(job))
    assert [result for result, _ in on] == off
    assert all(bool(warned) == (result[0] == step) for result, warned in on)


@pytest.mark.parametrize("on", [[], [EVEN]])
@pytest.mark.usefixtures("_as_upstream_resumes")
def test_a_second_train_hears_nothing_of_the_first(on):
    checkpoint = checkpoint_at(2, stream(3))

    def job(rank):
        store = torch.distributed.distributed_c10d._get_default_store()
        trainer, keys = trainer_for(stream(3, 0)), []
        for resume in (None, checkpoint, checkpoint):
            trainer.train_dataset = stream(3, 0)
            trainer.train(resume_from_checkpoint=resume)
            keys.append(store.num_keys())
            time.sleep(0.3 * rank)
        return trainer.state.global_step, keys[1] == keys[2]

    with switched(on=on), shards.fast_clock():
        assert completed(job) == [(3, True)] * 2


def test_a_rank_that_is_empty_after_a_resume():
    checkpoint = checkpoint_at(2, stream(4))
    outcome = observe(lambda rank: train(stream(0 if rank else 4), resume=checkpoint)).outcomes[1]
    assert outcome.error == "EmptyShardError"
    assert "Rank 0 still has data" in outcome.value


@pytest.mark.usefixtures("_as_upstream_resumes")
def test_a_resume_that_finds_nothing_left_warns():
    checkpoint = checkpoint_at(3, stream(3, 0))
    job = shards.with_warnings(lambda rank: train(stream(3, 0), resume=checkpoint))
    for steps, (warning,) in completed(job):
        assert steps == 3
        assert "nothing was trained" in warning


@pytest.mark.parametrize("dispatch", [False, True])
def test_a_healthy_run_is_bit_identical(dispatch):
    def job(rank):
        rows = [row(index) for index in range(10)]
        trainer = trainer_for(rows, dispatch=dispatch, gradient_accumulation_steps=2)
        trainer.train()
        assert pickle.loads(pickle.dumps(trainer.state)) == copy.deepcopy(trainer.state)
        return shards.fingerprint(trainer.model), sorted(vars(trainer))

    shards.assert_same_when_unguarded(job)


@pytest.mark.parametrize("kind", [Trainer, OwnLoader])
def test_even_epochs_leaves_even_shards_and_a_peeking_callback_alone(kind):
    class Peek(TrainerCallback):
        def on_train_begin(self, args, state, control, train_dataloader, **kwargs):
            if args.process_index == 0:
                next(iter(train_dataloader))

    def job(rank):
        random.seed(0)
        trainer = trainer_for(rows_for(kind, 3), kind, callbacks=[Peek()], eval_strategy="epoch")
        trainer.train()
        return shards.fingerprint(trainer.model), sorted(vars(trainer))

    with switched(on=[EVEN]):
        even = completed(job)
    assert even == completed(job)


@pytest.mark.parametrize("seeks", [False, True])
def test_even_epochs_keeps_a_resume_exact(seeks, monkeypatch):
    monkeypatch.setattr(resume_transformers, "dataset", shards.uneven_stream(oracle.ROWS))
    # Without shimkit, rank 0 reads on into the rest of its shard.
    job = oracle.Job("shuffle", ranks=2, accumulation=1 if seeks else 2, habits=("is-mended",))
    says = ["Uneven shards"]
    with switched(on=[EVEN, "exact-resume"] if seeks else [EVEN]):
        oracle.assert_resumes(resume_transformers.train, job, weights=seeks, says=says)
