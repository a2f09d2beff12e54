"""Lets the ranks of a metric tell each other small facts."""

import json
import zlib
from collections.abc import Callable
from typing import Any


class Peers:
    """Talks through the metric's own gather function, which may be the only channel there is."""

    def __init__(self, metric: Any, gather: Callable[..., Any], group: Any) -> None:
        self._gather = gather
        self._group = group
        self.device = _device_for(metric, group)

    def exchange(self, fact: Any) -> list[Any]:
        """Return every rank's `fact`. Where all say the same, that takes one gather of two ints."""
        payload = json.dumps(fact).encode()
        headers = self._gather_ints([len(payload), zlib.crc32(payload)])
        if all(header == headers[0] for header in headers):
            return [fact] * len(headers)
        # Of one length, as a custom gather need not cope with ragged tensors.
        padded = payload.ljust(max(length for length, _ in headers))
        return [json.loads(bytes(row)) for row in self._gather_ints(list(padded))]

    def _gather_ints(self, values: list[int]) -> list[list[int]]:
        import torch

        gathered = self._gather(torch.tensor(values, device=self.device), group=self._group)
        rows: list[list[int]] = torch.stack(list(gathered)).reshape(-1, len(values)).tolist()
        return rows


def _device_for(metric: Any, group: Any) -> Any:
    import torch

    # A metric with only list states works on a GPU without ever having been moved there.
    states = [getattr(metric, name) for name in metric._reductions]
    firsts = [state[0] if isinstance(state, list) and state else state for state in states]
    for holder in (metric, *(each for each in firsts if isinstance(each, torch.Tensor))):
        if holder.device.type != "cpu":
            return holder.device
    distributed = torch.distributed
    if (
        distributed.is_available()
        and distributed.is_initialized()
        and (group is None or isinstance(group, distributed.ProcessGroup))
        and distributed.get_backend(group) == "nccl"
    ):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
