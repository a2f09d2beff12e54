"""Lets the ranks of a metric tell each other small facts."""

import json
import zlib
from collections.abc import Callable
from typing import Any

from shimkit.patches.torchmetrics._states import tensors_of

_EXACT_IN_FLOAT32 = 2**24


class Peers:
    """Talks through the metric's own gather function, which may be the only channel there is."""

    def __init__(self, metric: Any, gather: Callable[..., Any], group: Any) -> None:
        self._gather = gather
        self._group = group
        self.device = _device_for(metric, gather, group)

    def exchange(self, fact: Any) -> list[Any]:
        """Return every rank's `fact`. If all say the same, that takes one gather of two numbers.

        A function that reduces in place of gathering shows no difference, so all seem to agree.
        """
        payload = json.dumps(fact).encode()
        headers = self._gather_ints([len(payload), zlib.crc32(payload) % _EXACT_IN_FLOAT32])
        if all(header == headers[0] for header in headers):
            return [fact] * len(headers)
        # Of one length, as a custom gather need not cope with ragged tensors.
        padded = payload.ljust(max(length for length, _ in headers))
        return [json.loads(bytes(row)) for row in self._gather_ints(list(padded))]

    def _gather_ints(self, values: list[int]) -> list[list[int]]:
        import torch

        # As floats, which a function that averages in place can take too.
        sent = torch.tensor(values, dtype=torch.float32, device=self.device)
        gathered = torch.stack(list(self._gather(sent, group=self._group)))
        rows: list[list[int]] = gathered.reshape(-1, len(values)).long().tolist()
        return rows


def _device_for(metric: Any, gather: Callable[..., Any], group: Any) -> Any:
    """Choose a device that `gather` takes, of the same type on full and on empty ranks."""
    import torch
    from torchmetrics.utilities.distributed import gather_all_tensors

    held = [tensor.device for tensors in tensors_of(metric).values() for tensor in tensors[:1]]
    if gather is not gather_all_tensors:
        # It need not use the group. All that is known is that it takes the metric's states.
        return metric.device if metric.device in held or not held else held[0]
    if metric.device.type != "cpu":
        return metric.device
    # A metric with only list states works on a GPU without ever having been moved there.
    types = _device_types_of(group)
    if "cpu" in types:
        return metric.device
    return next((each for each in held if each.type != "cpu"), torch.device(*types[:1] or ["cpu"]))


def _device_types_of(group: Any) -> list[str]:
    """Return the device types that a torch process group carries, and none for any other group."""
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized()):
        return []
    if group is not None and not isinstance(group, dist.ProcessGroup):
        return []
    if not hasattr(dist, "get_backend_config"):  # Before torch 2, a group has one backend.
        return ["cuda" if dist.get_backend(group) == "nccl" else "cpu"]
    # Such as "cpu:gloo,cuda:nccl".
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
