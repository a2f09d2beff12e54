"""Recognising padding, and getting upstream's code through it."""

from typing import Any


def flat(mask: Any) -> Any:
    return mask.values() if mask.is_nested else mask


def rows_with_tokens(mask: Any) -> Any:
    """Return a flag for each row. No row can be picked from a nested tensor, so there all count."""
    return mask.values().new_ones(mask.size(0)).bool() if mask.is_nested else mask.any(-1).bool()


def only_rows(batch: Any, rows: Any) -> Any:
    """Return some rows of a `DataProto`, without the columns that a mask cannot index."""
    tensors = [key for key, value in batch.batch.items() if not getattr(value, "is_nested", False)]
    arrays = [key for key, value in batch.non_tensor_batch.items() if hasattr(value, "shape")]
    return batch.select(tensors, arrays).select_idxs(rows)


def with_one_token(mask: Any) -> Any:
    """Return an all-zero mask with one token set, so that upstream runs and names its metrics."""
    mask = mask.clone()
    values = flat(mask)
    values[(slice(0, 1),) * values.dim()] = 1
    return mask


def replaced(data: Any, **fields: Any) -> Any:
    """Return a shallow copy of a `TensorDict` with other tensors or counts."""
    from verl.utils.tensordict_utils import assign_non_tensor

    data = data.copy()
    for key, value in fields.items():
        if isinstance(value, int):
            assign_non_tensor(data, **{key: value})
        else:
            data[key] = value
    return data


def has_no_tokens_anywhere(data: Any) -> bool:
    """Say whether the whole mini-batch is padding. The engine has counted its tokens already."""
    from verl.utils.tensordict_utils import get_non_tensor_data

    count = get_non_tensor_data(data, "batch_num_tokens", None)
    return isinstance(count, int | float) and count == 0


def dividing_by_one(data: Any) -> Any:
    """Turn the 0 / 0 of a mini-batch without tokens into 0 / 1."""
    return replaced(data, batch_num_tokens=1) if has_no_tokens_anywhere(data) else data


def with_tensors(batch: Any, **tensors: Any) -> Any:
    """Return a `DataProto` with some of its tensors replaced."""
    return type(batch)(replaced(batch.batch, **tensors), batch.non_tensor_batch, batch.meta_info)
