"""Saves and resumes torchtitan's real loader over a few JSON files, for the reproducers."""

from typing import Any

import torch

from shimkit._rigs.streams import shimkit_warnings
from shimkit._rigs.torchtitan_loader import build_loader, write_files


def _loader() -> Any:
    """A pass has about ten batches."""
    texts = [[f"{letter}{number}....." for number in range(10)] for letter in "ab"]
    return build_loader(write_files(texts), rank=0)


def tokens_added_to_a_state() -> int:
    dataset = _loader().dataset
    samples = iter(dataset)
    next(samples)
    buffer = next(value for value in dataset.state_dict().values() if isinstance(value, list))
    length = len(buffer)
    next(samples)
    return len(buffer) - length


def warnings_on_another_batch_size() -> list[str]:
    first = _loader()
    next(iter(first))
    resumed = type(first)(_loader().dataset, 0, 2, batch_size=2)
    with shimkit_warnings() as warned:
        resumed.load_state_dict(first.state_dict())
    return warned


def draws_around_a_resume() -> tuple[float, float]:
    first, resumed = _loader(), _loader()
    next(iter(first))
    state, uninterrupted = first.state_dict(), torch.rand(()).item()
    resumed.load_state_dict(state)
    next(iter(resumed))
    return uninterrupted, torch.rand(()).item()
