"""What a trainer should log for the samples of `tiny_llama`, worked out without the trainer."""

import functools
import statistics
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shimkit._rigs import tiny_llama


class Tokens(NamedTuple):
    """One value for each labelled token."""

    losses: list
    entropies: list
    hits: list


@functools.cache
def _tokens_of(sample):
    (row,) = tiny_llama.rows([sample])
    with torch.no_grad():
        log_probs = tiny_llama.model()(torch.tensor([row["input_ids"]])).logits[0].log_softmax(-1)
    pairs = [pair for pair in zip(log_probs, row["labels"][1:], strict=False) if pair[1] != -100]
    return Tokens(
        [-float(each[label]) for each, label in pairs],
        [-float(each.exp() @ each) for each, _ in pairs],
        [float(each.argmax() == label) for each, label in pairs],
    )


def token_mean(samples, field="losses"):
    """Return the mean over the samples' labelled tokens, or None if they have none."""
    return mean(value for sample in samples for value in getattr(_tokens_of(sample), field))


def mean(values):
    values = [value for value in values if value is not None]
    return statistics.fmean(values) if values else None


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def close_to(expected):
    # Before version 5, transformers rounds the logged loss to four places.
    return pytest.approx(expected, abs=1e-4)


def without_timing(history):
    timed = ("runtime", "second", "_time")
    return [{k: v for k, v in logs.items() if not k.endswith(timed)} for logs in history]


class Waits(TorchDispatchMode):
    """Counts collectives, and the operations that would make the host wait on a GPU."""

    syncs = collectives = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        by_mask = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
        blocking_copy = name == "_to_copy" and "device" in kwargs and not kwargs.get("non_blocking")
        waits = name in ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")
        self.syncs += waits or by_mask or blocking_copy
        self.collectives += operation.namespace == "c10d"
        return operation(*args, **kwargs)
