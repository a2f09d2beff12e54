"""Tells, for each of TRL's trainers, how much of a logged mean came from rows that have tokens.

TRL takes three kinds of mean for a micro-batch. One over the tokens of all ranks is wrong only if
there is no token. One over ranks, or over rows, counts a zero for each that is masked, so dividing
by the real ones' share mends it.
"""

import functools
import math
import re
import weakref
from contextvars import ContextVar
from typing import Any, NamedTuple

from shimkit._metrics import padding
from shimkit._metrics.absent_loss import labels_of
from shimkit._metrics.host_copy import start_host_copy

_CLIP_MEANS = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean")
# These losses of GRPO are divided by the tokens of the whole generation, on all ranks.
_POOLED_LOSSES = ("dapo", "cispo", "vespo")
# By trainer and by `model.training`: a flag on the device, for the latest generation.
_masked_generations: weakref.WeakKeyDictionary[Any, dict[bool, Any]] = weakref.WeakKeyDictionary()
# Set by `trl-padded-metrics`, for a step in which it cuts what TRL gathers.
padding_being_cut: ContextVar[padding.Padding | None] = ContextVar("padding", default=None)


class RealRows:
    """The base suits a trainer whose means are all over tokens.

    Made before upstream computes its metrics, and read after. `own` is what this rank tells its
    peers, and starts with its flags or counts of real rows.
    """

    def __init__(self, trainer: Any, own: Any, has_no_loss: Any) -> None:
        accelerator = trainer.accelerator
        self.has_no_loss = has_no_loss
        self._ranks = accelerator.num_processes
        self.on_device = accelerator.gather(own.int().view(-1)) if self._ranks > 1 else own
        self._read = start_host_copy(self.on_device)
        # At the end of a loader, gather_for_metrics keeps only this many entries.
        state = accelerator.gradient_state
        self._kept = state.remainder if state.end_of_dataloader and state.remainder > 0 else None
        if state.in_dataloader and (step := padding.of_streams.get(state.active_dataloader)):
            self._kept = step.real_rows
        self._kept_rows = self._kept
        self._is_cut = (step := padding_being_cut.get()) is not None
        if step:
            self._kept, self._kept_rows = step.real_ranks(self._ranks), step.real_rows

    @property
    def table(self) -> Any:
        """A NumPy array with a line for each rank."""
        return self._read().reshape(self._ranks, -1)

    def is_complete(self) -> bool:
        return bool(self.table.all())

    def share(self, name: str, value: float) -> float:
        """Return 0 if the metric observed nothing, and 1 if it is right as it is."""
        return float(self.table[: self._kept].any())


class Pairs(RealRows):
    """DPO. `is_legacy` is for up to 0.28, which averages each rank's mean of the logits."""

    def __init__(self, trainer: Any, real: Any, *, is_legacy: bool) -> None:
        super().__init__(trainer, real, ~real.any())
        self._is_legacy = is_legacy

    def share(self, name: str, value: float) -> float:
        if name.startswith(("logps/", "rewards/")):
            kept = self._kept_rows if self._is_legacy or self._is_cut else None
            return float(self.table.ravel()[:kept].mean())
        if self._is_legacy:
            return float(self.table[: self._kept].any(1).mean())
        if math.isnan(value) and not self.table[: self._kept].any(1).all():
            return 0  # Some releases average a masked rank's NaN into the entropy.
        return super().share(name, value)


class _KindCounts(NamedTuple):
    """Rows of KTO. Each field is one number, or a column with one for each rank."""

    real_chosen: Any
    real_rejected: Any
    chosen: Any
    rejected: Any


class Unpaired(RealRows):
    """KTO."""

    def __init__(self, trainer: Any, real: Any, is_chosen: Any) -> None:
        import torch

        own = _KindCounts(is_chosen & real, ~is_chosen & real, is_chosen, ~is_chosen)
        super().__init__(trainer, torch.stack(own).sum(1), ~real.any())

    def is_complete(self) -> bool:
        rows = _KindCounts(*self.table.sum(0))
        return bool(rows.real_chosen == rows.chosen and rows.real_rejected == rows.rejected)

    def share(self, name: str, value: float) -> float:
        rows = _KindCounts(*self.table[: self._kept].sum(0))
        if name in ("logps/chosen", "rewards/chosen"):
            return float(rows.real_chosen / max(rows.chosen, 1))
        if name in ("logps/rejected", "rewards/rejected"):
            return float(rows.real_rejected / max(rows.rejected, 1))
        kinds = (rows.real_chosen, rows.real_rejected)
        return float(all(kinds) if name == "rewards/margins" else any(kinds))


class _CompletionCounts(NamedTuple):
    """Each field is one number, or a column with one for each rank."""

    real_rows: Any
    rows: Any  # A subclass may drop rows on some ranks.
    tokens: Any
    averaged: Any  # What upstream divides its sums over tokens by.


class Completions(RealRows):
    """GRPO and RLOO."""

    def __init__(self, trainer: Any, mask: Any, has_no_loss: Any) -> None:
        import torch

        tokens, level = mask.sum(1), getattr(trainer, "importance_sampling_level", None)
        rows, is_single = torch.ones_like(tokens), trainer.max_completion_length == 1
        # GRPO takes a single column for one value a row, and averages it without the mask. Newer
        # releases cut a masked micro-batch down to that, and its rows then count as zeros.
        averaged = rows if level and mask.shape[1] == 1 and not is_single else tokens
        own = _CompletionCounts(tokens.sign(), rows, tokens, averaged)
        super().__init__(trainer, torch.stack(own).sum(1), has_no_loss)
        self._averages_ranks = _averages_means_of_ranks() and not (level and is_single)
        self._clips_rows = level != "token"

    @property
    def _total(self) -> _CompletionCounts:
        return _CompletionCounts(*self.table.sum(0))

    @property
    def _is_rank_real(self) -> Any:
        return _CompletionCounts(*self.table.T).real_rows > 0

    def is_complete(self) -> bool:
        total = self._total
        return bool(total.real_rows == total.rows)

    def is_all_masked(self) -> Any:
        """Return a flag on the device."""
        return ~_CompletionCounts(*self.on_device.view(self._ranks, -1).T).real_rows.any()

    def share(self, name: str, value: float) -> float:
        total = self._total
        if name in _CLIP_MEANS and self._clips_rows:
            return float(total.real_rows / total.rows)
        if name not in ("kl", "entropy", *_CLIP_MEANS) or not total.real_rows:
            return float(total.real_rows > 0)
        if self._averages_ranks:
            return float(self._is_rank_real.mean())
        return float(total.tokens / total.averaged)

    def without_masked(self, ratios: Any) -> Any:
        """Take the masked ones out of a gathered ratio for each rank, or for each row."""
        total = self._total
        if total.real_rows and ratios.shape == (self._ranks,):
            return ratios.masked_fill(ratios.new_tensor(self._is_rank_real) == 0, math.nan)
        if total.real_rows and ratios.shape == (total.rows,):
            # A masked row's is NaN or 0, and so among the lowest.
            return ratios.nan_to_num(-1).topk(int(total.real_rows)).values
        return ratios


def of_sft(trainer: Any, inputs: Any, num_items_in_batch: Any) -> RealRows | None:
    if (labels := labels_of(inputs)) is None:
        return None
    has_tokens = (labels != -100).any()
    rows = RealRows(trainer, has_tokens, has_no_loss=None)
    if (size := _ranks_in_one_loss(trainer)) > 1:
        group = trainer.accelerator.process_index // size
        has_tokens = rows.on_device.view(-1, size)[group].any()
    if not trainer.compute_loss_func:  # A loss function of the user's may not need labels.
        rows.has_no_loss = _has_no_loss(has_tokens, num_items_in_batch)
    return rows


def _ranks_in_one_loss(trainer: Any) -> int:
    """Under DeepSpeed's sequence parallelism, neighbouring ranks all get their group's loss.

    Under context parallelism a rank's loss is that of its own slice, and tensor-parallel ranks
    hold the same labels.
    """
    config: Any = getattr(trainer.accelerator, "parallelism_config", None)
    is_shared = getattr(config, "sp_backend", None) == "deepspeed" and trainer.model.training
    return int(config.sp_size) if is_shared else 1


def of_dpo(trainer: Any, inputs: Any, num_items_in_batch: Any) -> RealRows | None:
    if "completion_mask" not in inputs:  # Up to 0.28.
        return None
    chosen, rejected = inputs["completion_mask"][:, 1:].bool().any(1).chunk(2)
    return Pairs(trainer, chosen | rejected, is_legacy=False)


def of_kto(trainer: Any, inputs: Any, num_items_in_batch: Any) -> RealRows | None:
    import torch

    if "completion_mask" not in inputs or not torch.is_tensor(inputs.get("label")):
        return None
    real = inputs["completion_mask"][:, 1:].bool().any(1)
    return Unpaired(trainer, real, inputs["label"].bool())


def of_completions(trainer: Any, inputs: Any, num_items_in_batch: Any = None) -> Completions | None:
    if (mask := inputs.get("completion_mask")) is None:
        return None
    if inputs.get("tool_mask") is not None:
        mask = mask * inputs["tool_mask"]
    mask = mask.bool()
    has_no_loss = ~mask.any()
    if getattr(trainer, "loss_type", "") in _POOLED_LOSSES:
        # A masked micro-batch's zero is then a true part of a sum, unless all of them are masked.
        has_no_loss &= _masked_generations.get(trainer, {}).get(trainer.model.training, False)
    return Completions(trainer, mask, has_no_loss)


def note_generation(trainer: Any, rows: Completions) -> None:
    _masked_generations.setdefault(trainer, {})[trainer.model.training] = rows.is_all_masked()


@functools.cache
def _averages_means_of_ranks() -> bool:
    """Up to 1.8, GRPO and RLOO average each rank's mean. Later releases pool the tokens."""
    import trl

    release = re.match(r"(\d+)\.(\d+)", trl.__version__)
    return release is not None and (int(release[1]), int(release[2])) <= (1, 8)


def _has_no_loss(has_tokens: Any, shared_count: Any) -> Any:
    """Where micro-batches share one count of tokens, an empty one's zero is part of a sum."""
    if shared_count is None:
        return ~has_tokens
    is_zero = shared_count == 0
    if isinstance(is_zero, bool):
        return has_tokens.new_full((), is_zero)
    return is_zero.all() if is_zero.dim() else is_zero
