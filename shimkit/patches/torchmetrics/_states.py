"""Describes a metric's states, and gives a rank placeholders for the tensors that it lacks."""

from typing import Any, NamedTuple

from shimkit._metrics.empty_metric import ONLY_PADDING


class Layout(NamedTuple):
    """What one rank really holds of one state: a dtype, a shape and a device type per tensor."""

    is_list: bool
    tensors: list[tuple[str, list[int], str]]


def is_empty(metric: Any) -> bool:
    """True if never updated. States that were loaded, merged or shared count as data."""
    import torch

    if metric._update_count and metric._update_count is not ONLY_PADDING:
        return False
    for name in metric._reductions:
        state, default = getattr(metric, name), metric._defaults.get(name)
        if isinstance(state, torch.Tensor) and isinstance(default, torch.Tensor):
            if not torch.equal(state, default.to(state)):
                return False
        elif not isinstance(state, list) or state:
            return False
    return True


def holds_a_tensor(metric: Any) -> bool:
    """Say whether upstream finds anything to send, however deep in a state."""
    import torch
    from torchmetrics.metric import apply_to_collection

    if any(tensors_of(metric).values()):
        return True
    nested: list[Any] = []
    states = [getattr(metric, name) for name in metric._reductions]
    apply_to_collection(states, torch.Tensor, nested.append)
    return bool(nested)


def gather_counts(metric: Any) -> list[int]:
    """Return how many tensors each state has to send. Upstream needs all ranks to agree on it."""
    return [
        min(len(tensors), 1) if _is_concatenated(metric, name) else len(tensors)
        for name, tensors in tensors_of(metric).items()
    ]


def layouts_of(metric: Any) -> dict[str, Layout]:
    """Concatenate the "cat" lists, as upstream is about to, and describe what will be sent."""
    from torchmetrics.utilities.data import dim_zero_cat

    layouts = {}
    for name, tensors in tensors_of(metric).items():
        is_list = isinstance(getattr(metric, name), list)
        if is_list and tensors and _is_concatenated(metric, name):
            tensors = [dim_zero_cat(tensors)]
            setattr(metric, name, tensors)
        described = [
            (str(each.dtype).removeprefix("torch."), list(each.shape), each.device.type)
            for each in tensors
        ]
        layouts[name] = Layout(is_list, described)
    return layouts


def add_placeholders(metric: Any, ranks: list[dict[str, Any]], device: Any) -> dict[int, list[int]]:
    """Fill this rank's states up with zeros shaped like its peers' tensors.

    `ranks` has each rank's layouts, and none for an empty rank. Return, by the `id` of each tensor
    that this rank will send, the ranks whose tensor in that gather is real.
    """
    import torch

    has_data = not is_empty(metric)
    real_on = {}
    for name, tensors in tensors_of(metric).items():
        layouts = {rank: Layout(*each[name]) for rank, each in enumerate(ranks) if name in each}
        longest = max(layouts.values(), key=lambda layout: len(layout.tensors))
        if not longest.tensors:
            continue
        # Views, so that a tensor which sits in two places has two ids.
        sent = [each.view_as(each) for each in tensors if has_data]
        is_list = isinstance(getattr(metric, name), list) if sent else longest.is_list
        for dtype, shape, device_type in longest.tensors[len(sent) :]:
            where = device if device.type == device_type else device_type
            sent.append(torch.zeros(shape, dtype=getattr(torch, dtype), device=where))
        for index, tensor in enumerate(sent):
            real_on[id(tensor)] = [r for r, each in layouts.items() if index < len(each.tensors)]
        setattr(metric, name, sent if is_list else sent[0])
    return real_on


def unstack(metric: Any) -> None:
    """Give the only rank's tensors the shape they have in one process.

    Upstream stacks those that have no reduction, and not all its own metrics cope with one row.
    """
    for name, tensors in tensors_of(metric).items():
        if metric._reductions[name] is None and tensors and getattr(metric, name) is tensors[0]:
            setattr(metric, name, tensors[0][0])


def tensors_of(metric: Any) -> dict[str, list[Any]]:
    """Return each state as a list of tensors. A list of other things is not ours to gather."""
    import torch

    states = {name: getattr(metric, name) for name in metric._reductions}
    lists = {name: state if isinstance(state, list) else [state] for name, state in states.items()}
    return {
        name: items if items and isinstance(items[0], torch.Tensor) else []
        for name, items in lists.items()
    }


def _is_concatenated(metric: Any, name: str) -> bool:
    from torchmetrics.utilities.data import dim_zero_cat

    return metric._reductions[name] is dim_zero_cat
