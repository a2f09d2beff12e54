"""`gather_for_metrics` gives each row once, on real Gloo ranks."""

import itertools
import pickle

import datasets
import pytest
import torch
import torch._dynamo  # Or each forked rank that counts waits would import it.
from torch.utils.data import DataLoader

from shimkit._rigs.gathering import Numbers, accelerator
from support.absent_losses import Waits
from support.padding import on_ranks, same_with_and_without, sizes
from support.patches import assert_three_ways, switched

IDS = ["accelerate-stream-padding", "accelerate-sampler-padding", "accelerate-dispatch-padding"]


class SizedNumbers(Numbers):
    def __len__(self):
        return self.count


class Blocks(Numbers):
    """Each worker reads its own number of rows."""

    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        return iter(range(sum(self.count[:worker]), sum(self.count[: worker + 1])))


def prepared(dataset, size, *, dispatch=False, split=False, stateful=False, **options):
    own = accelerator(
        dispatch_batches=dispatch, split_batches=split, use_stateful_dataloader=stateful
    )
    return own, own.prepare(DataLoader(dataset, size, **options))


def gathered(own, loader):
    return [row for batch in loader for row in own.gather_for_metrics(batch).tolist()]


@pytest.mark.parametrize("patch_id", IDS)
def test_three_ways(patch_id):
    assert_three_ways(patch_id, affected=True)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_row_is_gathered_once_from_the_same_batches(ranks):
    def loaders(rows, size):
        yield prepared(range(rows), size)
        yield prepared(range(rows + size + 1), size, sampler=range(rows))
        yield prepared(Numbers(rows), size)
        yield prepared(SizedNumbers(rows), size, stateful=True)
        yield prepared(Numbers(rows), size * ranks, split=True)
        if 2 * rows >= ranks:  # Below that, the unpatched ranks' shapes differ.
            yield prepared(Numbers(rows), size, dispatch=True)

    def rank(_):
        return [
            (rows, gathered(own, loader), [batch.tolist() for batch in loader])
            for rows, size in sizes(ranks, 8)
            for own, loader in loaders(rows, size)
        ]

    with switched(off=["all"]):
        unpatched = on_ranks(rank, ranks)
    for results, before in zip(on_ranks(rank, ranks), unpatched, strict=True):
        assert [seen for _, seen, _ in results] == [list(range(rows)) for rows, *_ in results]
        assert [batches for *_, batches in results] == [batches for *_, batches in before]
        assert results != before


@pytest.mark.parametrize(("ranks", "rows"), [(3, 1), (5, 2)])
def test_a_dispatched_stream_with_far_fewer_rows_than_ranks(ranks, rows):
    def rank(_):
        own, loader = prepared(Numbers(rows), 2, dispatch=True)
        return [gathered(own, loader) for _ in range(2)]

    assert on_ranks(rank, ranks) == [[list(range(rows))] * 2] * ranks


@pytest.mark.parametrize("persistent", [False, True])
def test_each_worker_pads_its_own_last_batch(persistent):
    shares = [(7,), (1, 14), (9, 0, 3), (13, 4, 5)]

    def rank(_):
        passes = []
        for counts in shares:
            options = {"num_workers": len(counts), "persistent_workers": persistent}
            own, loader = prepared(Blocks(counts), 2, **options)
            passes += [sorted(gathered(own, loader)) for _ in range(1 + persistent)]
        return passes

    expected = [list(range(sum(counts))) for counts in shares for _ in range(1 + persistent)]
    assert on_ranks(rank) == [expected] * 2


def test_a_stream_of_datasets_with_nested_outputs_and_objects():
    stream = datasets.Dataset.from_dict({"id": range(5)}).to_iterable_dataset()

    def rank(_):
        own, loader = prepared(stream, 2)
        nested, texts = [], []
        for batch in loader:
            ids = batch["id"]
            nested += own.gather_for_metrics({"pair": (ids, ids[:, None])})["pair"][1].tolist()
            texts += own.gather_for_metrics([str(each) for each in ids.tolist()])
        return nested, "".join(texts)

    assert on_ranks(rank) == [([[0], [1], [2], [3], [4]], "01234")] * 2


def test_what_is_not_per_row_and_a_programs_own_handling_stay_as_they_are():
    def rank(_):
        own, loader = prepared(Numbers(5), 2)
        seen = {"padded": [], "sums": [], "mixed": [], "cut": [], "ahead": []}
        for batch in loader:
            seen["padded"] += own.gather(batch).tolist()
            seen["sums"] += own.gather_for_metrics(batch.sum()).tolist()
            seen["mixed"] += own.gather_for_metrics((batch, batch.repeat(2)))[0].tolist()
            seen["cut"] += own.gather_for_metrics(batch)[: 5 - len(seen["cut"])].tolist()
        for batch, _ in itertools.pairwise(itertools.chain(loader, [None])):
            seen["ahead"] += own.gather_for_metrics(batch).tolist()
        seen["after"] = own.gather_for_metrics(torch.ones(2)).tolist()
        seen["dropped"] = gathered(*prepared(Numbers(5), 2, drop_last=True))
        return seen, b"shimkit.patches" in pickle.dumps(loader.dataset)

    (seen, _), _ = same_with_and_without(rank)
    assert seen["cut"] == seen["ahead"][:5] == [0, 1, 2, 3, 4]


def test_a_dataset_that_tells_accelerate_its_length_is_believed():
    class Told(list):
        total_dataset_length = 3

    def rank(_):
        return gathered(*prepared(Told(range(9)), 2, sampler=range(4)))

    assert same_with_and_without(rank) == [[0, 1, 2]] * 2


def test_a_sampler_that_pads_or_misstates_its_length_is_left_alone():
    class Guesses(torch.utils.data.SequentialSampler):
        def __len__(self):
            return 6

    def rank(_):
        samplers = [*range(9), 0, 1, 2], Guesses(range(9))
        return [gathered(*prepared(range(9), 2, sampler=each)) for each in samplers]

    assert same_with_and_without(rank)[0] == [list(range(9))] * 2


def test_no_sync_or_collective_is_added():
    def rank(_):
        own, loader = prepared(Numbers(5), 2)
        with Waits() as waits:
            for batch in loader:
                own.gather_for_metrics(batch)
        return waits.syncs, waits.collectives

    with switched(off=IDS):
        unpatched = on_ranks(rank)
    assert on_ranks(rank) == unpatched
