import pytest
import torch
from datasets.distributed import split_dataset_by_node
from transformers import Trainer, TrainingArguments

from shimkit._rigs.ranks import results_of, run_ranks
from support.row_oracle import new_warnings, source


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.rows = []

    def forward(self, i):
        self.rows += i.tolist()
        return {"loss": self.weight * i.float().mean()}


@pytest.mark.parametrize(("is_split", "rows", "warnings"), [(True, 24, 1), (False, 48, 0)])
def test_trainer_reports_a_stream_that_is_already_split(is_split, rows, warnings):
    def train(rank):
        stream, model = source("arrow", 4), Recorder()
        stream = split_dataset_by_node(stream, rank, 2) if is_split else stream
        options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "save_strategy": "no"}
        arguments = TrainingArguments("out", max_steps=6, per_device_train_batch_size=4, **options)
        with new_warnings() as warned:
            Trainer(model, arguments, train_dataset=stream).train()
        return model.rows, len(warned)

    first, second = results_of(run_ranks(train))
    assert (len({*first[0], *second[0]}), first[1], second[1]) == (rows, warnings, warnings)
