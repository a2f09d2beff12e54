"""torchtitan reads its data in an endless loop, and never asks whether a pass gave anything."""

from typing import Any

from shimkit.patches.torchtitan import _grain_streams, _text_datasets
from shimkit.patching import Patch, Seen, Window

PATCH = Patch(
    "torchtitan-empty-shard",
    topic="shards",
    symptom="A rank or loader worker with no usable rows spins for ever while its peers block. "
    "From 0.4.0, an empty stream ends that rank's training in silence.",
    cause="The datasets start a new pass whenever one ends, even if it gave nothing.",
    cure="Raises EmptyShardError once so many passes in a row gave nothing that the shard will not "
    "recover, or when a repeating stream ends.",
    window=Window("0.1.0", fault_is_older=True),
    needs=("datasets", "torch"),
    modules_vary=True,
)

for _module, _dataset, _optional in (
    ("torchtitan.hf_datasets.text_datasets", "HuggingFaceTextDataset", False),  # 0.2.1 to 0.3.0
    ("torchtitan.hf_datasets.text_datasets", "ChatDataset", True),  # 0.3.0
    ("torchtitan.datasets.hf_datasets", "HuggingFaceDataset", False),  # 0.1.0 and 0.2.0
):
    PATCH.wraps(_module, f"{_dataset}.__init__", optional=_optional)(_text_datasets.remember_rank)
    PATCH.wraps(_module, f"{_dataset}.__iter__", optional=_optional)(_text_datasets.count_samples)
    PATCH.wraps(_module, f"{_dataset}._get_data_iter", optional=_optional)(
        _text_datasets.stop_spinning
    )

for _module, _attribute, _fix in (  # From 0.4.0
    ("loader", "GrainDataLoader.__init__", _grain_streams.collect_streams),
    ("loader", "GrainDataLoader.__iter__", _grain_streams.refuse_to_end),
    ("dataset", "SingleDatasetConfig._build_iter_dataset", _grain_streams.count_kept_rows),
    ("sources", "_HuggingFaceCursorIterator.__next__", _grain_streams.watch_cursor),
):
    PATCH.wraps(f"torchtitan.components.data.{_module}", _attribute)(_fix)


@PATCH.reproducer
def _reproduce() -> Seen:
    import os

    from shimkit._rigs import torchtitan_loader
    from shimkit._rigs.ranks import results_of, run_ranks
    from shimkit._shards.verdict import SPIN_PASSES

    torchtitan_loader.import_loader()
    paths = torchtitan_loader.write_files([["some text to train on", "drop"]])
    rejected, spun = [], 86

    def is_kept(row: dict[str, str]) -> bool:
        if row["text"] == "drop":
            rejected.append(row)
        if len(rejected) > 2 * SPIN_PASSES:
            os._exit(spun)  # The spin may be in a thread, and would never end.
        return row["text"] != "drop"

    def read(rank: int) -> Any:
        return next(iter(torchtitan_loader.build_loader(paths, rank, is_kept=is_kept))) is not None

    peer, empty = run_ranks(read)
    results_of([peer])
    if empty.error == "EmptyShardError":
        return Seen(False, "a filter leaves rank 1 no rows: EmptyShardError")
    if (empty.kind, empty.value) != ("died", spun):
        raise RuntimeError(f"neither the fault nor the guard: {empty}")
    return Seen(True, f"a filter leaves rank 1 no rows: {2 * SPIN_PASSES} passes, no end")
