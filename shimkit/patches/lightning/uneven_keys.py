"""Lightning reduces each rank's logged values in turn, trusting that all ranks have the same.

Before it does so for a loader, we have the ranks compare their keys. A rank that lacks one gets a
placeholder that adds nothing to the reduction.
"""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any

from shimkit._shards.monitor import innermost
from shimkit.patches.lightning import _logged_keys
from shimkit.patches.lightning._logged_keys import Agreement
from shimkit.patches.lightning._packages import TRAINER, wraps_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-uneven-keys",
    topic="metrics",
    symptom="Validation or testing hangs when a rank has no batch or does not log a synced key. "
    "Ranks that log different keys get each other's values.",
    cause="Each rank reduces the keys that it has, and they are paired by position.",
    cure="The ranks agree on their keys, with one small gather for each evaluation loader, and one "
    "more after an epoch-end hook of yours.",
    window=Window("2.2.0", fault_is_older=True),
    needs=("torch",),
    requires=("lightning-synced-mean",),  # A rank that lacks a key has a count of 0 for it.
)

_wraps = functools.partial(wraps_in, TRAINER, PATCH)
_LOOP = "loops.evaluation_loop"
# The guard must see our gathers as part of the evaluation, and of none of its steps.
_GUARD = ("lightning-empty-shard",)


@dataclass
class _Evaluation:
    loop: Any
    next_loader: int = 0  # The first whose keys are not agreed yet.
    has_started: bool = False  # A rank whose loaders all have a length of 0 skips the loop.
    has_had_batch: bool = False
    agreement: Agreement | None = None
    placeholders: list[str] = field(default_factory=list)


_evaluations: dict[int, _Evaluation] = {}  # By the id of the trainer.
_syncing_trainers: weakref.WeakSet[Any] = weakref.WeakSet()


def _do_all_ranks_meet(trainer: Any) -> bool:
    """Say whether all ranks evaluate now. They must all give the same answer."""
    if not _logged_keys.has_peers(trainer):
        return False
    if trainer.state.fn != "fit" or trainer.sanity_checking or trainer in _syncing_trainers:
        return True
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        return False  # Each rank goes by its own clock.
    if trainer.check_val_every_n_epoch is None and isinstance(trainer.val_check_interval, int):
        return True
    # Epochs may end at different steps on different ranks, unless something rules that out.
    return (
        (trainer.max_steps == -1 and trainer.max_epochs != -1)
        or bool(trainer.early_stopping_callbacks)
        or any(
            getattr(each, "every_n_epochs", 0) and each.save_top_k
            for each in trainer.checkpoint_callbacks
        )
    )


@_wraps(_LOOP, "_EvaluationLoop.run", inside=_GUARD)
def _run(upstream: Upstream, self: Any) -> Any:
    if not _do_all_ranks_meet(self.trainer):
        return upstream(self)
    import torch

    evaluation = _evaluations[id(self.trainer)] = _Evaluation(self)
    try:
        outputs = upstream(self)
        if evaluation.has_started or self._combined_loader is None:
            return outputs
        with torch.no_grad():
            _agree_on_empty_loaders(evaluation, _loader_count(self))
            return self.on_run_end() if evaluation.has_started else outputs
    finally:
        _evaluations.pop(id(self.trainer), None)
        for name in evaluation.placeholders:
            self._results.pop(name, None)


@_wraps(_LOOP, "_EvaluationLoop.on_run_start")
def _on_run_start(upstream: Upstream, self: Any) -> Any:
    if evaluation := _evaluations.get(id(self.trainer)):
        evaluation.has_started = True
    return upstream(self)


@_wraps(_LOOP, "_EvaluationLoop._evaluation_step", outside=_GUARD)
def _before_batch(
    upstream: Upstream,
    self: Any,
    batch: Any,
    batch_idx: int,
    dataloader_idx: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if evaluation := _evaluations.get(id(self.trainer)):
        _agree_on_empty_loaders(evaluation, min(dataloader_idx or 0, _loader_count(self) - 1))
        evaluation.has_had_batch = True
    return upstream(self, batch, batch_idx, dataloader_idx, *args, **kwargs)


@_wraps(_LOOP, "_EvaluationLoop._store_dataloader_outputs")
def _after_loader(upstream: Upstream, self: Any) -> Any:
    evaluation = _evaluations.get(id(self.trainer))
    if evaluation and evaluation.next_loader < _loader_count(self):
        if not evaluation.has_had_batch:
            _select_next_loader(evaluation)
        _agree(evaluation)
        evaluation.next_loader += 1
    return upstream(self)


@_wraps(_LOOP, "_EvaluationLoop.on_run_end", outside=_GUARD)
def _on_run_end(upstream: Upstream, self: Any) -> Any:
    if evaluation := _evaluations.get(id(self.trainer)):
        _agree_on_empty_loaders(evaluation, _loader_count(self))
    return upstream(self)


@_wraps("trainer.connectors.logger_connector.logger_connector", "_LoggerConnector.on_epoch_end")
def _after_epoch_end_hooks(upstream: Upstream, self: Any) -> Any:
    evaluation = _evaluations.get(id(self.trainer))
    if evaluation and (last := evaluation.agreement):
        has_a_rank_left = last.is_skipping and not last.needs_all_ranks
        if last.has_epoch_end_hook and not has_a_rank_left:
            _agree(evaluation)
    return upstream(self)


@_wraps("callbacks.model_checkpoint", "ModelCheckpoint._should_save_on_train_epoch_end")
def _save_when_the_peers_do(upstream: Upstream, self: Any, trainer: Any) -> Any:
    # A rank without batches takes it that there is no validation to save after.
    at_epoch_end = upstream(self, trainer)
    if at_epoch_end and self._save_on_train_epoch_end is None and trainer in _syncing_trainers:
        return trainer.val_check_interval == 1.0 or not trainer.enable_validation
    return at_epoch_end


def _loader_count(loop: Any) -> int:
    return int(loop.num_dataloaders) if loop._is_sequential else 1


def _select_next_loader(evaluation: _Evaluation) -> None:
    loop = evaluation.loop
    loop._results.dataloader_idx = evaluation.next_loader if _loader_count(loop) > 1 else None


def _agree_on_empty_loaders(evaluation: _Evaluation, end: int) -> None:
    """Catch up with the peers on the loaders before `end`, which had no batch on this rank."""
    loop, connector = evaluation.loop, evaluation.loop.trainer._logger_connector
    while evaluation.next_loader < end:
        _select_next_loader(evaluation)
        agreement = _agree(evaluation)
        if agreement.needs_all_ranks and not evaluation.has_started:
            loop._logged_outputs = [{} for _ in range(evaluation.next_loader)]
            loop.on_run_start()
        if agreement.has_keys or (evaluation.has_started and loop.skip):
            connector.epoch_end_reached()
            loop._logged_outputs.append(connector.update_eval_epoch_metrics())
        evaluation.next_loader += 1


def _agree(evaluation: _Evaluation) -> Agreement:
    trainer, last = evaluation.loop.trainer, evaluation.agreement
    if not (last or evaluation.has_had_batch):
        _sync_buffers_as_a_batch_would(trainer.strategy.model)
    modules = trainer.lightning_module.modules()
    has_metric_to_gather = any(
        vars(m).get("_update_count") and _logged_keys.syncs(m) for m in modules
    )
    own = Agreement(
        needs_all_ranks=has_metric_to_gather or bool(last and last.needs_all_ranks),
        is_skipping=not evaluation.has_started,
        has_epoch_end_hook=_has_epoch_end_hook(trainer),
    )
    if guard := innermost():  # It names the fault if a peer's step still needs this rank.
        guard.check_before("all_gather")
    evaluation.agreement = _logged_keys.agree(trainer, own, evaluation.placeholders)
    if evaluation.agreement.has_keys and trainer.state.fn == "fit":
        _syncing_trainers.add(trainer)
    return evaluation.agreement


def _sync_buffers_as_a_batch_would(model: Any) -> None:
    """DDP's first forward pass after training broadcasts its buffers, and the peers wait in it."""
    from torch.nn.parallel import DistributedDataParallel

    if isinstance(model, DistributedDataParallel) and model.will_sync_module_buffers():
        if guard := innermost():
            guard.stop_checking()  # This pairs with a peer's step on purpose.
        model._sync_buffers()
        model.require_forward_param_sync = False


def _has_epoch_end_hook(trainer: Any) -> bool:
    name = "on_test_epoch_end" if trainer.testing else "on_validation_epoch_end"
    hooks = [getattr(each, name) for each in (trainer.lightning_module, *trainer.callbacks)]
    own = ("lightning.pytorch.", "pytorch_lightning.")
    return any(not getattr(hook, "__module__", "").startswith(own) for hook in hooks)


@PATCH.reproducer
def _log_a_different_key_on_each_rank() -> Seen:
    from shimkit._rigs.lightning_logging import validate_on_ranks
    from shimkit._rigs.reproducing import judge

    logged, _ = validate_on_ranks([{"cats": [1.0]}], [{"dogs": [9.0]}])
    text = f"rank 0 logs cats=1 and rank 1 dogs=9; rank 0 gets {logged}"
    return judge(logged, healthy={"cats": 1, "dogs": 9}, faulty=logged == {"cats": 5}, text=text)
