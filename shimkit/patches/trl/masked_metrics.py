"""TRL logs a zero for what a masked row, micro-batch or rank did not observe.

Each trainer appends a micro-batch's metrics to lists, and `log` averages the lists. So around
`compute_loss` we mend or mark the new entries, and before `log` we take the marked ones out.
"""

import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from shimkit._metrics.absent_loss import report_no_tokens
from shimkit.patches.trl import _real_rows
from shimkit.patches.trl._real_rows import RealRows
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "trl-masked-metrics",
    topic="metrics",
    symptom="Truncated completions, or samples without labels, pull entropy, kl, "
    "mean_token_accuracy, logps and the logged losses towards zero.",
    cause="A mean over no tokens is logged as zero, and averaged with the real ones.",
    cure="Leaves masked rows, micro-batches and ranks out of what is logged. On several ranks, "
    "adds one small gather to those of each micro-batch. Gradients stay as they are.",
    window=Window("0.24.0", fault_is_older=True),
    needs=("datasets",),
)

# The beginnings of the names of the metrics that are taken over tokens, or over rows of them.
_OF_TOKENS = (
    *("mean_token_accuracy", "policy_loss", "clip_ratio", "cispo_clip_ratio"),
    *("logits/", "logps/", "rewards/", "sampling/", "vespo/"),
)
_Series = dict[str, list[float]]

_running: ContextVar[list[RealRows] | None] = ContextVar("real_rows", default=None)
_unfinished: ContextVar[Callable[[], None] | None] = ContextVar("unfinished", default=None)


class _Absent(float):
    """Keeps upstream's value and its place in the list, for a subclass that reads them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def _mended(rows: RealRows, name: str, value: float) -> float:
    if name not in ("entropy", "kl") and not name.startswith(_OF_TOKENS):
        return value
    share = rows.share(name, value)
    return value / share if share else _Absent(value)


def _mend_new_entries(rows: RealRows, series: _Series, lengths: dict[str, int]) -> None:
    new = [name for name, values in series.items() if len(values) > lengths.get(name, 0)]
    if not new or rows.is_complete():
        return
    for name in new:
        series[name][-1] = _mended(rows, name, series[name][-1])
    if isinstance(rows, _real_rows.Unpaired) and "rewards/margins" in new:
        margin = series["rewards/chosen"][-1] - series["rewards/rejected"][-1]
        series["rewards/margins"][-1] = _mended(rows, "rewards/margins", margin)


def _series_of(trainer: Any) -> _Series:
    series: _Series = trainer._metrics["train" if trainer.model.training else "eval"]
    return series


def _report_loss(trainer: Any, rows: RealRows) -> None:
    if rows.has_no_loss is not None:
        is_trls_own = getattr(trainer.compute_loss, "__module__", "").startswith("trl.")
        report_no_tokens(rows.has_no_loss, is_whole_loss=is_trls_own)


def _take_out_absent(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    best = (self.args.metric_for_best_model or "").removeprefix("eval_")
    for attribute in ("_metrics", "_stored_metrics"):
        for series in _entries(getattr(self, attribute, None), dict).values():
            for name, values in _entries(series, list).items():
                if _Absent not in map(type, values):
                    continue
                if real := [value for value in values if type(value) is not _Absent]:
                    series[name] = real
                elif name.removeprefix("eval_") != best:  # Without that one, the Trainer raises.
                    del series[name]
    return upstream(self, *args, **kwargs)


def _entries(store: Any, kind: type) -> dict[str, Any]:
    """A subclass may keep metrics of its own under TRL's names, in another shape."""
    items = store.items() if isinstance(store, dict) else ()
    return {key: value for key, value in items if isinstance(value, kind)}


def _wrap_trainer(
    name: str, find_real_rows: Callable[..., RealRows | None], *, optional: bool = False
) -> None:
    def mend_micro_batch(
        upstream: Upstream, self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        count = args[1] if len(args) > 1 else kwargs.get("num_items_in_batch")
        rows = find_real_rows(self, inputs, count) if hasattr(self, "_metrics") else None
        if rows is None:
            return upstream(self, model, inputs, *args, **kwargs)
        series = _series_of(self)
        lengths = {name: len(values) for name, values in series.items()}
        token = _running.set([rows])
        try:
            result = upstream(self, model, inputs, *args, **kwargs)
        finally:
            _running.reset(token)
        if finish := _unfinished.get():
            _unfinished.set(None)
            finish()
        _mend_new_entries(rows, series, lengths)
        _report_loss(self, rows)
        return result

    module = f"trl.trainer.{name.lower()}_trainer"
    PATCH.wraps(module, f"{name}Trainer.compute_loss", optional=optional)(mend_micro_batch)
    PATCH.wraps(module, f"{name}Trainer.log", optional=optional)(_take_out_absent)


_wrap_trainer("SFT", _real_rows.of_sft)
_wrap_trainer("DPO", _real_rows.of_dpo)
_wrap_trainer("GRPO", _real_rows.of_completions)
_wrap_trainer("RLOO", _real_rows.of_completions)
_wrap_trainer("KTO", _real_rows.of_kto, optional=True)


@PATCH.wraps("trl.trainer.grpo_trainer", "GRPOTrainer._generate_and_score_completions")
@PATCH.wraps("trl.trainer.rloo_trainer", "RLOOTrainer._generate_and_score_completions")
def _look_at_generation(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    series = _series_of(self)
    count = len(series.get("kl", ()))
    output = upstream(self, *args, **kwargs)
    if rows := _real_rows.of_completions(self, output):
        _real_rows.note_generation(self, rows)
    if rows and len(series.get("kl", ())) > count:
        # RLOO logs its kl here. The masks reach the host during the compute_loss that follows.
        mend = functools.partial(_mend_new_entries, rows, {"kl": series["kl"]}, {"kl": count})
        _unfinished.set(mend)
    return output


@PATCH.wraps("trl.trainer.utils", "nanmin")
def _lowest_of_real_rows(upstream: Upstream, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    # For clip_ratio/low_min, over one value a rank or one a row. Upstream has synced by now.
    rows = next(iter(_running.get() or ()), None)
    if isinstance(rows, _real_rows.Completions) and not rows.is_complete():
        tensor = rows.without_masked(tensor)
    return upstream(tensor, *args, **kwargs)


# Up to 0.28, DPO masks its pairs inside the forward pass, and returns its metrics.
@PATCH.wraps("trl.trainer.dpo_trainer", "DPOTrainer.concatenated_forward", optional=True)
def _find_masked_pairs(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    output = upstream(self, *args, **kwargs)
    if (found := _running.get()) == []:  # The policy's pass, which comes before the reference's.
        real = (output["chosen_logps"] != 0) | (output["rejected_logps"] != 0)
        found.append(_real_rows.Pairs(self, real, is_legacy=True))
        for name in ("mean_chosen_logits", "mean_rejected_logits"):  # Only ever logged.
            output[name] = output[name].where(real.any(), 0.0)
    return output


@PATCH.wraps("trl.trainer.dpo_trainer", "DPOTrainer.get_batch_loss_metrics", optional=True)
def _mend_returned_metrics(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    found: list[RealRows] = []
    token = _running.set(found)
    try:
        loss, metrics = upstream(self, *args, **kwargs)
    finally:
        _running.reset(token)
    for rows in found:
        is_trls_own = self.get_batch_loss_metrics.__module__.startswith("trl.")
        if is_trls_own:
            _report_loss(self, rows)
        if not rows.is_complete():
            metrics = {k: _mended(rows, k.removeprefix("eval_"), v) for k, v in metrics.items()}
    return loss, metrics


@PATCH.reproducer
def _evaluate_with_an_unlabelled_batch() -> Seen:
    from shimkit._rigs import trl_trainers
    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.tiny_llama import UNLABELLED

    def entropy(samples: list[int]) -> float:
        trainer = trl_trainers.sft(samples)
        trainer.evaluate()
        return float(trainer.state.log_history[0]["eval_entropy"])

    real, padded = entropy([0]), entropy([0, UNLABELLED])
    text = f"SFT's eval_entropy is {real:.2f}, and {padded:.2f} with a batch without labels"
    return judge(padded, healthy=real, faulty=math.isfinite(padded), text=text)
