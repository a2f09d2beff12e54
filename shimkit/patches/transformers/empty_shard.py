"""`Trainer` takes an epoch without a batch for the end of the data, on each rank by itself."""

import itertools
from dataclasses import dataclass
from typing import Any

from shimkit._shards.empty_shard import NOTHING, Watch, supervising
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "transformers-empty-shard",
    topic="shards",
    symptom="A rank with no samples leaves train() as if it had finished, and can save an "
    "untrained model; its peers hang or die in a collective.",
    cause="Trainer takes an epoch without a batch for the end of the data, whatever the other "
    "ranks hold and even if nothing was trained.",
    cure="Raises EmptyShardError on that rank before anything is saved, unless all ranks have run "
    "out together after training something.",
    window=Window("4.46.1", fault_is_older=True),
    needs=("accelerate", "torch"),
)


@dataclass
class _Run:
    watch: Watch
    is_resumed: bool = False
    epochs_begun: int = 0
    step_at_epoch_start: int = 0
    epoch_is_settled: bool = True  # It has had a batch, or its verdict.
    pass_is_ending: bool = False

    def feed(self, step: int) -> None:
        self.epoch_is_settled = self.watch.has_trained = True
        self.pass_is_ending = False
        self.watch.fed(step)

    def judge(self, handler: Any, step: int) -> None:
        self.epoch_is_settled = True
        loader, watch = handler.train_dataloader, self.watch
        epoch = getattr(loader, "iteration", self.epochs_begun - 1)
        if watch.has_trained or not self.is_resumed:
            watch.check(epoch, step)
        elif why := watch.peer_with_data(step):
            raise watch.error(epoch, why)
        else:  # The checkpoint may be from the very end of a one-shot stream.
            watch.warn(epoch, "No rank has had a batch since the resume, so nothing was trained.")


# By the id of the callback handler, the one object that the trainer and its events both lead to.
_runs: dict[int, _Run] = {}


@PATCH.wraps("transformers.trainer", "Trainer.train")
def _train(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    watch = Watch("transformers Trainer", (self.args.process_index, self.args.world_size))
    watch.between_passes()
    key = id(self.callback_handler)
    _runs[key] = _Run(watch)
    try:
        with supervising(watch.trainer):
            return upstream(self, *args, **kwargs)
    finally:
        _runs.pop(key, None)


@PATCH.wraps("transformers.trainer", "Trainer.evaluation_loop")
def _evaluation_loop(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    with supervising("transformers Trainer"):
        return upstream(self, *args, **kwargs)


@PATCH.wraps("transformers.trainer_callback", "CallbackHandler.on_epoch_begin")
def _on_epoch_begin(upstream: Upstream, self: Any, args: Any, state: Any, *a: Any, **k: Any) -> Any:
    if run := _runs.get(id(self)):
        if not run.epochs_begun:
            run.is_resumed = state.global_step > 0
        run.epochs_begun += 1
        run.step_at_epoch_start = state.global_step
        run.epoch_is_settled = False
        run.watch.between_passes()
    return upstream(self, args, state, *a, **k)


@PATCH.wraps("transformers.trainer", "Trainer.get_batch_samples")
def _get_batch_samples(
    upstream: Upstream, self: Any, epoch_iterator: Any, num_batches: int, *args: Any, **kwargs: Any
) -> Any:
    run, step = _runs.get(id(self.callback_handler)), self.state.global_step
    if run and not run.epoch_is_settled and num_batches:
        # Ahead of upstream, whose token count is a collective that an empty peer never joins.
        first = next(epoch_iterator, NOTHING)
        if first is not NOTHING:
            run.feed(step)
            epoch_iterator = itertools.chain([first], epoch_iterator)
        elif not (run.is_resumed and run.epochs_begun == 1):  # Else it may all have been skipped.
            run.judge(self.callback_handler, step)
    result = upstream(self, epoch_iterator, num_batches, *args, **kwargs)
    if run and not run.pass_is_ending:
        # accelerate reads one batch ahead, so peers can hear of the end before the last step.
        loader = self.callback_handler.train_dataloader
        if not result[0]:
            run.pass_is_ending = True
            run.watch.between_passes()
        elif len(result[0]) < num_batches or getattr(loader, "end_of_dataloader", False):
            run.pass_is_ending = True
            run.watch.fed(step, last=True)
    return result


@PATCH.wraps("transformers.trainer_callback", "CallbackHandler.on_step_begin")
def _on_step_begin(upstream: Upstream, self: Any, args: Any, state: Any, *a: Any, **k: Any) -> Any:
    run = _runs.get(id(self))
    if run and not run.epoch_is_settled:  # A subclass has its own `get_batch_samples`.
        run.feed(state.global_step)
    return upstream(self, args, state, *a, **k)


@PATCH.wraps("transformers.trainer_callback", "CallbackHandler.on_epoch_end")
def _on_epoch_end(
    upstream: Upstream, self: Any, args: Any, state: Any, control: Any, **kwargs: Any
) -> Any:
    if run := _runs.get(id(self)):
        run.watch.between_passes()
        # Upstream is giving up on an epoch that was not judged above. Saving comes next.
        is_idle = not run.epoch_is_settled and state.global_step == run.step_at_epoch_start
        if is_idle and control.should_training_stop:
            run.judge(self, state.global_step)
    return upstream(self, args, state, control, **kwargs)


@PATCH.reproducer
def _reproduce() -> Seen:
    import torch
    from transformers import Trainer, TrainingArguments

    from shimkit._rigs.ranks import results_of, run_ranks

    def train(rank: int) -> Any:
        arguments = TrainingArguments(
            "out",
            use_cpu=True,
            max_steps=4,
            per_device_train_batch_size=2,
            dataloader_drop_last=True,
            report_to=[],
            disable_tqdm=True,
        )
        rows = [{"input": torch.ones(1)}] * 3
        with supervising("the reproducer"):  # Or accelerate's guard would speak in our place.
            return Trainer(torch.nn.Linear(1, 1), arguments, train_dataset=rows).train().global_step

    outcomes = run_ranks(train)
    if all(outcome.error == "EmptyShardError" for outcome in outcomes):
        return Seen(False, "3 rows on 2 ranks with drop_last: EmptyShardError")
    if results_of(outcomes) != [0, 0]:
        raise RuntimeError(f"the ranks were not empty: {outcomes}")
    return Seen(True, "3 rows on 2 ranks with drop_last: train() returned after 0 of 4 steps")
