"""Ranks that log different synced keys for the training epoch get each other's values.

Before Lightning reduces them, the ranks compare their keys. A rank that lacks one gets a
placeholder that adds nothing to the reduction.
"""

import weakref
from typing import Any

from shimkit.patches.lightning import _logged_keys
from shimkit.patches.lightning._packages import TRAINER, wraps_in
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "lightning-training-keys",
    topic="metrics",
    symptom="Ranks that log different keys for the training epoch, with sync_dist=True, get each "
    "other's values, or hang.",
    cause="Each rank reduces the keys that it has, and they are paired by position.",
    cure="The ranks agree on their keys, with one small gather at the end of each epoch at which "
    "they meet anyway. Steps are untouched.",
    window=Window("2.2.0", fault_is_older=True),
    needs=("torch",),
    requires=("lightning-synced-mean",),  # A rank that lacks a key has a count of 0 for it.
)

_has_had_keys: weakref.WeakSet[Any] = weakref.WeakSet()  # Trainers, alike on all ranks.


@wraps_in(TRAINER, PATCH, "loops.fit_loop", "_FitLoop.on_advance_end")
def _agree_on_keys(upstream: Upstream, self: Any) -> Any:
    trainer = self.trainer
    if not (_logged_keys.has_peers(trainer) and _do_ranks_meet(trainer)):
        return upstream(self)
    results, placeholders = trainer._results, list[str]()
    if _logged_keys.agree(trainer, _logged_keys.Agreement(), placeholders).has_keys:
        _has_had_keys.add(trainer)
    try:
        return upstream(self)
    finally:
        for name in placeholders:
            results.pop(name, None)


def _do_ranks_meet(trainer: Any) -> bool:
    """Ranks need not end their epochs together, unless Lightning reduces or saves there."""
    if trainer in _has_had_keys or _logged_keys.awaiting_sync(trainer):
        return True
    is_saved_at_the_end = trainer.val_check_interval == 1.0 and trainer.check_val_every_n_epoch == 1
    return is_saved_at_the_end and any(
        type(each).__module__.startswith(TRAINER)  # A subclass may save without its peers.
        and getattr(each, "every_n_epochs", 0) == 1
        and each.save_top_k
        and each._save_on_train_epoch_end is not False
        for each in trainer.checkpoint_callbacks
    )


@PATCH.reproducer
def _log_a_different_key_on_each_rank() -> Seen:
    from shimkit._rigs.lightning_logging import train_on_ranks
    from shimkit._rigs.reproducing import judge

    logged, _ = train_on_ranks([{"cats": [1.0]}], [{"dogs": [9.0]}])
    text = f"in training, rank 0 logs cats=1 and rank 1 dogs=9; rank 0 gets {logged}"
    return judge(logged, healthy={"cats": 1, "dogs": 9}, faulty=logged == {"cats": 5}, text=text)
