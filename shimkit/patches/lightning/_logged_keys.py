"""Gives all ranks the same synced keys, in the same order, before Lightning reduces them."""

import dataclasses
import sys
import zlib
from typing import Any, NamedTuple


class Key(NamedTuple):
    """What a rank needs to join the reduction of a key that it never logged."""

    meta: Any  # Lightning's own description, less the function that syncs.
    dtype: Any  # None for a torchmetrics object.


class Agreement(NamedTuple):
    """Each field holds if it does on any rank."""

    has_keys: bool = False
    needs_all_ranks: bool = False  # There are keys, or metrics that a hook may compute.
    is_skipping: bool = False
    has_epoch_end_hook: bool = False


def agree(trainer: Any, own: Agreement, added: list[str]) -> Agreement:
    """Take one gather of five integers, and a second only if the ranks' keys differ.

    Appends to `added` the names of the placeholders that this rank had to make.
    """
    import torch
    import torch.distributed as dist

    results = trainer._results
    items = awaiting_sync(trainer)
    dtypes = {name: item.value.dtype if item.is_tensor else None for name, item in items.items()}
    own = own._replace(has_keys=bool(items), needs_all_ranks=bool(items) or own.needs_all_ranks)
    sent = torch.tensor(
        [zlib.crc32(repr(dtypes).encode()), *own], device=trainer.strategy.root_device
    )
    gathered = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, sent)
    checksums, *flags = torch.stack(gathered).T.tolist()
    if len(set(checksums)) > 1:
        by_rank: list[Any] = [None] * len(gathered)
        metas = {name: dataclasses.replace(item.meta, _sync=None) for name, item in items.items()}
        dist.all_gather_object(by_rank, {name: (metas[name], dtypes[name]) for name in items})
        for name, key in _union(by_rank).items():
            if name not in items:
                added.append(name)
            results.pop(name, None)  # They are reduced in the order of insertion.
            results[name] = _prepared(
                items[name] if name in items else _placeholder(trainer, key), key
            )
    return Agreement(*map(any, flags))


def awaiting_sync(trainer: Any) -> dict[str, Any]:
    """Return the results of the running loop that Lightning is still to reduce over all ranks."""
    items = trainer._results.valid_items()
    return {name: item for name, item in items if _awaits_sync(trainer, item)}


def has_peers(trainer: Any) -> bool:
    """Say whether the trainer runs on several ranks, and on all that there are."""
    import torch.distributed as dist

    is_distributed = dist.is_available() and dist.is_initialized()
    return bool(is_distributed and 1 < trainer.world_size == dist.get_world_size())


def syncs(metric: Any) -> bool:
    """Say whether computing a torchmetrics object gathers from all ranks."""
    return any(
        getattr(each, "_reductions", None) and each._to_sync and each.process_group is None
        for each in metric.modules()
    )


def _awaits_sync(trainer: Any, item: Any) -> bool:
    meta = item.meta
    if not meta.on_epoch or item._computed is not None or meta.sync.rank_zero_only:
        return False
    if item.is_tensor:
        return bool(meta.sync.should) and meta.sync.group is None
    try:
        is_attribute = trainer.lightning_module.get_submodule(meta.metric_attribute) is item.value
    except AttributeError:
        return False
    return is_attribute and syncs(item.value)


def _union(by_rank: list[dict[str, tuple[Any, Any]]]) -> dict[str, Key]:
    import torch

    keys: dict[str, Key] = {}
    for name, (meta, dtype) in (pair for each in by_rank for pair in each.items()):
        if name not in keys or dtype is torch.float64:
            keys[name] = Key(meta, dtype)
    return keys


def _placeholder(trainer: Any, key: Key) -> Any:
    """Return a result that observed nothing: a sum and a count of 0, or an infinite extremum."""
    module = sys.modules[type(trainer._results).__module__]
    key.meta.sync = module._Sync(fn=trainer.strategy.reduce, _should=True)
    item = module._ResultMetric(key.meta, is_tensor=key.dtype is not None)
    item._update_count = 1  # Or it warns that it was never updated.
    if item.is_tensor:
        return item.to(trainer.strategy.root_device)
    item.value = trainer.lightning_module.get_submodule(key.meta.metric_attribute)
    return item


def _prepared(item: Any, key: Key) -> Any:
    if item.is_tensor:
        item.value = item.value.to(key.dtype)
        return item
    # A metric that an earlier loader has computed would answer from its cache, and join no gather.
    for each in item.value.modules():
        if hasattr(each, "_computed"):
            each._computed = None
    return item
