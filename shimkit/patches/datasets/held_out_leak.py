import contextlib
from collections.abc import Callable
from typing import Any

from shimkit._streams.checkpoint import KEEP_STATES
from shimkit._streams.held_out.layouts import countings
from shimkit._streams.held_out.pairs import (
    Layout,
    Sharing,
    Tag,
    is_paired,
    note_cut,
    note_reading,
    retagged,
    tag_of,
)
from shimkit._streams.held_out.plans import make_plans, plan_of, with_plans
from shimkit._streams.mended_pass import Pass, track_passes
from shimkit._streams.pipeline import (
    MODULE,
    TRACKER,
    at_start,
    flatten,
    fresh_state,
    is_a,
    since_oldest,
    steps,
    worker_info,
)
from shimkit._streams.readers import Reading, before_reading
from shimkit._streams.steps import SHUFFLE, SKIP, TAKE
from shimkit.patching import Patch, Seen, Upstream

PATCH = Patch(
    "datasets-held-out-leak",
    topic="rows",
    symptom="With base.take(n) for validation and base.skip(n) for training, held-out rows are "
    "trained on.",
    cause="Each counts the first n rows of what it is given, and that changes with the epoch's "
    "shuffle, and with the sharing out between workers, ranks and the parts of a concatenation.",
    cure="Once a stream has been cut both ways, holds out the n rows that one reader gets first in "
    "epoch 0: the take delivers those, and the skip all others. Either alone is left as it is.",
    window=since_oldest(),
    upstream=f"{TRACKER}/issues/5435",
)

_MEND_SHARES = ("datasets-idle-workers", "datasets-skip-after-split")


@PATCH.wraps(MODULE, "IterableDataset.skip")
@PATCH.wraps(MODULE, "IterableDataset.take")
def tag_step(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = upstream(self, *args, **kwargs)
    with contextlib.suppress(Exception):  # A source of the user's own may hold anything.
        if result._ex_iterable.n > 0:
            note_cut(self, result)
    return result


@PATCH.wraps(MODULE, f"{SKIP}.shard_data_sources", outside=_MEND_SHARES)
@PATCH.wraps(MODULE, f"{TAKE}.shard_data_sources", outside=_MEND_SHARES)
def note_share(
    upstream: Upstream, self: Any, num_shards: int, index: int, contiguous: bool = True
) -> Any:
    share, tag = upstream(self, num_shards, index, contiguous=contiguous), tag_of(self)
    if tag is None or share is self or num_shards < 2 or self.num_shards < 2:
        return share
    sharing = Sharing(self, min(num_shards, self.num_shards), index, contiguous)
    return retagged(share, sharings=(*tag.sharings, sharing))


@PATCH.wraps("datasets.utils._dill", "Pickler.dispatch.get")
def leave_tags_out_of_fingerprints(upstream: Upstream, key: type, default: Any = None) -> Any:
    return (lambda pickler, tag: pickler.save(bool(tag))) if key is Tag else upstream(key, default)


def note_lone_half(reading: Reading) -> None:
    """If the other half is made later, the rows that this one has counted are the held-out ones."""
    dataset = reading.dataset
    for step in steps(dataset._ex_iterable):
        if (tag := tag_of(step)) is None or is_paired(step) or tag.sharings:
            continue
        is_split = dataset._distributed != tag.cut.layout.settings.get("distributed")
        # One rank alone may look at its first training row, and the ranks must not come to differ.
        if (reading.workers or dataset.epoch or is_split) and (
            reading.by_loader or is_a(step, TAKE)
        ):
            note_reading(tag.cut.pair, Layout.of(dataset, dataset.epoch, reading.workers))


def hold_rows_out(make_pipeline: Callable[[], Any], this_pass: Pass) -> Any:
    dataset, root, worker = this_pass.dataset, this_pass.dataset._ex_iterable, this_pass.worker
    is_being_built = not hasattr(dataset, "_state_dict")
    if is_being_built or not any(map(is_paired, steps(root))):
        return make_pipeline()
    if worker and this_pass.loaded and at_start(this_pass.loaded):
        this_pass.start_over()  # It has the shape of the whole pipeline, and not of this share.
    if not (worker or dataset.epoch or dataset._distributed) and all(map(_is_as_cut, steps(root))):
        return make_pipeline()  # Paging with take() and skip() would take cubic time to plan.
    layout = Layout.of(dataset, dataset.epoch, worker.num_workers if worker else 0)
    plans = make_plans(countings(layout, worker=worker.id if worker else None), dataset.epoch)
    if not (plans and this_pass.may_mend(PATCH)):
        return make_pipeline()
    state = dataset._starting_state_dict
    try:
        dataset._ex_iterable = with_plans(root, plans)
        dataset._starting_state_dict = None if worker else state  # A worker loads it later.
        return make_pipeline()
    finally:
        dataset._ex_iterable, dataset._starting_state_dict = root, state


def _is_as_cut(step: Any) -> bool:
    if (tag := tag_of(step)) is None:
        return not is_a(step, SHUFFLE)
    was_split = "distributed" in tag.cut.layout.settings
    return not (tag.sharings or was_split or tag.cut.pair.earlier_layout)


before_reading(PATCH, note_lone_half)
track_passes(PATCH, is_paired, hold_rows_out, outside=("datasets-later-epochs",))


@PATCH.wraps(MODULE, f"{SKIP}._init_state_dict")
@PATCH.wraps(MODULE, f"{TAKE}._init_state_dict")
def start_plan(upstream: Upstream, self: Any) -> Any:
    return plan.start(self, upstream) if (plan := plan_of(self)) else upstream(self)


@PATCH.wraps(MODULE, f"{SKIP}.__iter__")
@PATCH.wraps(MODULE, f"{TAKE}.__iter__")
def read_rows(upstream: Upstream, self: Any) -> Any:
    plan = plan_of(self)
    return flatten(plan.item_chunks(self, as_tables=False)) if plan else upstream(self)


@PATCH.wraps(MODULE, f"{SKIP}._iter_arrow", optional=True, outside=("datasets-arrow-skip",))
@PATCH.wraps(MODULE, f"{TAKE}._iter_arrow", optional=True)
def read_tables(upstream: Upstream, self: Any) -> Any:
    plan = plan_of(self)
    return flatten(plan.item_chunks(self, as_tables=True)) if plan else upstream(self)


@PATCH.wraps(MODULE, "IterableDataset.state_dict", inside=(PATCH.id,), outside=KEEP_STATES)
def report_the_plans_keys(upstream: Upstream, self: Any) -> Any:
    """torch.distributed.checkpoint loads into the keys of a state from before the first pass."""
    state = upstream(self)
    is_fresh = not worker_info() and state["epoch"] == self.epoch and at_start(state)
    return (
        fresh_state(self) if is_fresh and any(map(is_paired, steps(self._ex_iterable))) else state
    )


@PATCH.reproducer
def train_on_two_ranks() -> Seen:
    from shimkit._rigs.shares import count_rows, on_two_ranks
    from shimkit._rigs.streams import ROWS, generated, numbers

    base = generated(shards=2)
    validation, train = base.take(10), base.skip(10)
    return count_rows([numbers(validation), *on_two_ranks(lambda split: split(train))], ROWS)
