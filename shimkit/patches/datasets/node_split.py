import itertools
from collections.abc import Iterator
from typing import Any

from shimkit._streams.pipeline import MODULE, TRACKER, is_a, shallow_copy
from shimkit.patching import Patch, Seen, Upstream, Window, warn_once

PATCH = Patch(
    "datasets-node-split",
    topic="rows",
    symptom="When the shards do not divide between the ranks, split_dataset_by_node gives rank 0 "
    "every row and the others none.",
    cause="Taking every n-th row starts afresh in each batch, and a batch is one row.",
    cure="Hands the split one batch per rank at a time, so that each rank gets a full batch.",
    window=Window("4.8.0", "4.8.2", fixed="4.8.3"),
    upstream=f"{TRACKER}/pull/8081",
)


@PATCH.wraps(MODULE, "StepExamplesIterable._iter_arrow")
def split_whole_rounds(upstream: Upstream, self: Any) -> Any:
    batcher = self.ex_iterable
    # Fixed code batches after the split, and so never has this shape.
    if not is_a(batcher, "RebatchedArrowExamplesIterable") or (batcher.batch_size or 0) <= 0:
        return upstream(self)

    def rounds() -> Iterator[Any]:
        import pyarrow

        # Rows left over from the shared batches may still fill one of this rank's.
        batches = shallow_copy(batcher, drop_last_batch=False).iter_arrow()
        # With the patch, only the last round leaves a position that is not a whole number of them.
        was_unpatched = batcher._state_dict and batcher._state_dict["batch_idx"] % self.step
        while group := list(itertools.islice(batches, self.step)):
            if was_unpatched:
                was_unpatched = False
                warn_once(
                    f"This checkpoint goes back to a stream with the fault that {PATCH.id} mends: "
                    f"{PATCH.symptom} From here on this rank reads only its part, and the other "
                    "ranks' positions do not match. Start the data over: do not load their states."
                )
            tables = [table for _, table in group]
            if batcher.batch_size == 1:  # This rank keeps one, and the others may have other types.
                tables = [tables[min(self.offset, len(tables) - 1)]] * len(tables)
            yield group[0][0], pyarrow.concat_tables(tables, promote_options="permissive")

    shortest = batcher.batch_size if batcher.drop_last_batch else 1
    batches = upstream(shallow_copy(self, ex_iterable=shallow_copy(batcher, _iter_arrow=rounds)))
    return ((key, table) for key, table in batches if len(table) >= shortest)


@PATCH.reproducer
def split_one_shard_three_ways() -> Seen:
    from datasets.distributed import split_dataset_by_node

    from shimkit._rigs.reproducing import judge
    from shimkit._rigs.streams import ROWS, numbers, source

    shares = [numbers(split_dataset_by_node(source(), rank, 3)) for rank in range(3)]
    return judge(
        shares,
        healthy=[list(range(rank, ROWS, 3)) for rank in range(3)],
        faulty=len(shares[0]) == ROWS,
        text=f"three ranks get {[len(share) for share in shares]} rows",
    )
