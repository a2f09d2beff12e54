"""torchdata's loader by itself, at each end of the window. The trainers' tests build on it."""

import importlib.metadata
import itertools

import pytest
import torch
from packaging.version import Version

import shimkit
from support.patches import assert_stays_out, assert_three_ways

if Version(importlib.metadata.version("torchdata")) < Version("0.8"):

    def test_it_stays_out_where_there_is_no_stateful_loader():
        assert_stays_out("torchdata-resumed-pass", "not-affected")

    def test_exact_resume_does_without_it():
        from shimkit._rigs.trainer_job import resume_trainer

        shimkit.enable("exact-resume")
        resumed = resume_trainer(rows=200, saved_at=44, steps=45)
        assert (resumed.rows, resumed.first_row_read > 0) == ([44], True)

else:
    from torchdata.stateful_dataloader import StatefulDataLoader

    from shimkit._loaders.position import Layout, Place, Stamp, new_entry
    from shimkit._loaders.resharing import reshare
    from shimkit._loaders.sources import StateSource
    from shimkit._loaders.tracker import track
    from support.resume import ROWS, Job, dataset

    KINDS = ["stateless", "stateful", "shuffle", "table"]

    def build(data, workers, batch_size=4):
        torch.manual_seed(0)
        loader = StatefulDataLoader(
            dataset(Job(data)), batch_size, shuffle=data == "table", num_workers=workers
        )
        track(loader).reach = 2
        return loader, Place(0, 0, Layout(1, workers, batch_size))

    def rows(batches, count=None):
        return [row for batch in itertools.islice(batches, count) for row in batch["row"].tolist()]

    def test_three_ways():
        assert_three_ways("torchdata-resumed-pass", affected=True)

    @pytest.mark.parametrize("workers", [0, 2])
    @pytest.mark.parametrize("data", KINDS)
    def test_resumes_from_before_a_batch_that_was_read_ahead(data, workers):
        trained, position = [], None
        for count in (5, 3, None):
            loader, place = build(data, workers)
            if position:
                loader.load_state_dict(position.state)
                track(loader).resume(StateSource(loader, position, "test"))
            trained += rows(batches := iter(loader), count)
            if count:
                next(batches)
                state = loader.state_dict()
                position = track(loader).position_before(loader, place, state, batches, ahead=1)
        assert trained == rows(build(data, workers)[0])
        assert len(set(rows(loader))) == ROWS

    @pytest.mark.parametrize("data", KINDS)
    def test_resumes_with_other_workers_and_batch_sizes(data):
        trained, entry = [], None
        for workers, size, count in ((2, 4, 5), (0, 3, 7), (1, 5, None)):
            loader, place = build(data, workers, size)
            track(loader).resume(entry and reshare(loader, place, entry, "test"))
            trained += rows(iter(loader), count)
            position = track(loader).position(loader, place, loader.state_dict())
            entry = new_entry(Stamp(attempt="", save=1), place.layout, [position])
        assert trained == rows(build(data, 2)[0])
