"""Decides whether a batch's loss is absent, on the device and without waiting for it.

A batch without labels has a loss of 0 / 0, so a NaN and no label together are the sign. Trainers
that avoid that NaN, as TRL's do, say so themselves with `report_no_tokens`.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

_IGNORED = -100


class _Report(NamedTuple):
    has_no_tokens: Any  # A flag on the device.
    is_whole_loss: bool  # False if a subclass may add a real term to the loss.


_report: ContextVar[_Report | None] = ContextVar("no_tokens", default=None)


def report_no_tokens(has_no_tokens: Any, *, is_whole_loss: bool) -> None:
    """Say, while a loss is computed, whether it is a mean over no tokens."""
    _report.set(_Report(has_no_tokens, is_whole_loss))


def labels_of(inputs: Any) -> Any:
    """Return the labels that a causal model predicts, or None if the batch has none to read."""
    if not isinstance(inputs, Mapping):
        return None
    labels: Any = inputs.get("shift_labels")
    if labels is None:
        labels = inputs.get("labels")
        if _is_dense(labels) and labels.dim() > 1 and labels.shape[-1] > 1:
            labels = labels[..., 1:]
    # A narrow integer type cannot hold the ignored index, or would compare it modulo 256.
    return labels if _is_dense(labels) and labels.dtype.is_signed else None


def _is_dense(labels: Any) -> bool:
    import torch

    return torch.is_tensor(labels) and labels.layout == torch.strided and not labels.is_nested


def _beside(loss: Any, flag: Any) -> Any:
    return flag.to(loss.device, non_blocking=loss.device.type != "cpu")


class BatchLoss:
    """Made before the step on one batch, which may take the labels out of `inputs`."""

    def __init__(self, inputs: Any) -> None:
        names = ("labels", "shift_labels") if isinstance(inputs, Mapping) else ()
        self._inputs = {name: inputs.get(name) for name in names}
        _report.set(None)

    def is_absent(self, loss: Any) -> Any:
        """Return a flag on the device, or None if there is no telling."""
        if (report := _report.get()) is not None:
            flag = _beside(loss, report.has_no_tokens)
            if report.is_whole_loss:
                return flag
            return flag & (loss.isnan() | (loss == 0))
        if (labels := labels_of(self._inputs)) is None:
            return None
        return loss.isnan() & _beside(loss, (labels == _IGNORED).all())
