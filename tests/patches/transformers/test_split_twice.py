import pytest
import torch
from datasets.distributed import split_dataset_by_node
from transformers import Trainer, TrainingArguments

from shimkit._rigs.ranks import results_of, run_ranks
from support.row_oracle import source


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.rows = []

    def forward(self, i):
        self.rows += i.tolist()
        return {"loss": self.weight * i.float().mean()}


@pytest.mark.parametrize("is_split", [True, False])
def test_trainer_gets_each_row_once(is_split):
    def train(rank):
        stream, model = source("arrow", 4), Recorder()
        stream = split_dataset_by_node(stream, rank, 2) if is_split else stream
        options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "save_strategy": "no"}
        arguments = TrainingArguments("out", max_steps=6, per_device_train_batch_size=4, **options)
        Trainer(model, arguments, train_dataset=stream).train()
        return model.rows

    first, second = results_of(run_ranks(train))
    assert sorted(first + second) == list(range(48))
