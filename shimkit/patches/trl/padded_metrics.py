"""TRL's own evaluation metrics count the rows that only pad the ranks.

For each step, a trainer gathers from all ranks and appends a mean to a list, and `log` averages the
lists. In a padded step we cut what TRL's code gathers, and then weigh that step by its real rows.
"""

import functools
import itertools
import math
import sys
from typing import Any

from shimkit._metrics.padding import Padding, is_dispatched, padding_of
from shimkit.patches.trl._real_rows import padding_being_cut
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "trl-padded-metrics",
    topic="metrics",
    symptom="On several ranks, evaluation metrics such as DPO's rewards/accuracies or the reward "
    "trainer's accuracy count some rows twice.",
    cause="The last step's repeated rows are gathered, and that step weighs as much as a full one.",
    cure="Cuts those rows from TRL's gathers, and weighs the step by its real rows. The batches "
    "stay as they are.",
    window=Window("0.24.0", fault_is_older=True),
    needs=("datasets",),
)

# The names of TRL's means, or their first parts. A subclass may keep sums of its own beside them.
_MEANS = (
    *("accuracy", "aux_loss", "entropy", "kl", "margin", "mean_reward", "mean_token_accuracy"),
    *("nll_loss", "logits/", "logps/", "rewards/"),
)


@PATCH.wraps("trl.trainer.sft_trainer", "SFTTrainer.evaluation_loop")
@PATCH.wraps("trl.trainer.dpo_trainer", "DPOTrainer.evaluation_loop")
@PATCH.wraps("trl.trainer.reward_trainer", "RewardTrainer.evaluation_loop")
@PATCH.wraps("trl.trainer.kto_trainer", "KTOTrainer.evaluation_loop", optional=True)
def _count_real_rows(
    upstream: Upstream, self: Any, dataloader: Any, *args: Any, **kwargs: Any
) -> Any:
    accelerator, ranks = self.accelerator, self.accelerator.num_processes
    if ranks == 1:
        return upstream(self, dataloader, *args, **kwargs)
    weights: dict[str, dict[int, float]] = {}  # By metric and by place in its list.
    steps = itertools.count()

    def predict(prediction_step: Upstream, *args: Any, **kwargs: Any) -> Any:
        is_first = next(steps) == 0
        is_current = accelerator.gradient_state.active_dataloader is dataloader
        padding = padding_of(dataloader, ranks) if is_current else None
        if padding is None or padding.real_rows == padding.rows:
            return prediction_step(*args, **kwargs)
        lengths = {name: len(values) for name, values in _means_of(self).items()}
        kept = padding.in_whole_rounds(ranks) if is_first else padding
        cut = functools.partial(_gather_real_rows, kept, ranks)
        token = padding_being_cut.set(kept)
        try:
            with (
                temporarily(accelerator, "gather", cut),
                temporarily(accelerator, "gather_for_metrics", cut),
            ):
                result = prediction_step(*args, **kwargs)
        finally:
            padding_being_cut.reset(token)
        full_step = dataloader.total_batch_size if is_dispatched(dataloader) else padding.rows
        for name, values in _means_of(self).items():
            for place in range(lengths.get(name, 0), len(values)):
                weights.setdefault(name, {})[place] = padding.real_rows / full_step
        return result

    with temporarily(self, "prediction_step", predict):
        output = upstream(self, dataloader, *args, **kwargs)
    for name, values in _means_of(self).items():
        _reweigh(values, weights.get(name, {}))
    return output


def _means_of(trainer: Any) -> dict[str, list[Any]]:
    store = getattr(trainer, "_metrics", None) or getattr(trainer, "_stored_metrics", None)
    series = store.get("eval") if isinstance(store, dict) else None
    return {
        name: values
        for name, values in (series.items() if isinstance(series, dict) else ())
        if isinstance(values, list) and _is_a_mean(name.removeprefix("eval_"))
    }


def _is_a_mean(name: str) -> bool:
    is_named = name in _MEANS or name.partition("/")[0] + "/" in _MEANS
    return is_named and not name.endswith("_sum")  # Older releases of KTO keep sums and counts.


def _gather_real_rows(
    padding: Padding, ranks: int, gather: Upstream, own: Any, *args: Any, **kwargs: Any
) -> Any:
    gathered = gather(own, *args, **kwargs)
    if not (hasattr(own, "ndim") and _is_called_by_trl()):
        return gathered
    entries = len(own) if own.ndim else 1
    if entries * ranks == padding.rows:
        return gathered[: padding.real_rows]
    return gathered[: entries * padding.real_ranks(ranks)]  # A rank's total cannot be taken apart.


def _is_called_by_trl() -> bool:
    """A subclass's own gathers keep their shapes."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("shimkit._core."):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").startswith("trl."))


def _reweigh(values: list[Any], weights: dict[int, float]) -> None:
    """Change the last padded step's entry so that the list's plain mean is the weighted one."""
    # `trl-masked-metrics` gives an entry that it will leave out a type of its own.
    real = {place: value for place, value in enumerate(values) if type(value) is float}
    if (padded := real.keys() & weights.keys()) and math.isfinite(sum(real.values())):
        total = sum(value * weights.get(place, 1) for place, value in real.items())
        mean = total / sum(weights.get(place, 1) for place in real)
        values[max(padded)] += mean * len(real) - sum(real.values())


@PATCH.reproducer
def _evaluate_3_rows_on_2_ranks() -> Seen:
    from trl import SFTTrainer  # noqa: F401 - before the fork

    from shimkit._rigs import trl_trainers
    from shimkit._rigs.ranks import results_of, run_ranks
    from shimkit._rigs.reproducing import judge

    def entropy(rank: int) -> float:
        trainer = trl_trainers.sft([0, 3, 6], ddp_backend="gloo")  # Each with as many labels.
        trainer.evaluate()
        return round(float(trainer.state.log_history[0]["eval_entropy"]), 4)

    alone, shared = (results_of(run_ranks(entropy, ranks))[0] for ranks in (1, 2))
    text = f"for 3 rows, SFT's eval_entropy is {alone} on one rank and {shared} on two"
    return judge(shared, healthy=alone, faulty=shared != alone, text=text)
