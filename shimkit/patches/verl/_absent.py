"""An observation that was never made."""

import struct
from typing import Any

# A NaN with a payload of its own. No computation produces it, so a real NaN stays distinct. It is
# a plain float, which keeps the counts per rank equal and unpickles where shimkit is missing.
_BYTES = b"\x7f\xf8absent"
ABSENT: float = struct.unpack(">d", _BYTES)[0]


def is_absent(value: object) -> bool:
    return isinstance(value, float) and value != value and struct.pack(">d", value) == _BYTES


def is_sum(value: Any) -> bool:
    return hasattr(value, "aggregation") and value.aggregation.name == "SUM"


def all_absent(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the metrics of a batch that held only padding: the same keys, nothing observed."""
    return {key: _absent(value) for key, value in metrics.items()}


def _absent(value: Any) -> Any:
    if not hasattr(value, "aggregation"):
        return ABSENT
    metric = value.init_list()
    metric.extend({"SUM": [0.0], "MEAN": [ABSENT]}.get(value.aggregation.name, []))
    return metric
