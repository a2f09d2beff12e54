"""transformers' `Trainer` as a trainer of the resume oracle."""

import os
from unittest import mock

import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

from support.resume import Net, Trace, dataset, weights_of

transformers.logging.set_verbosity_error()
# On several CPU ranks, transformers 4 loads its optimizer onto "cpu:0", which torch does not know.
torch.serialization.register_package(
    0, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
)


class Model(Net):
    _keys_to_ignore_on_save = None

    def forward(self, row, return_loss=True):
        return {"loss": super().forward(row)}


class Steering(TrainerCallback):
    def __init__(self, launch):
        self.launch = launch
        self.trainer = None

    def on_step_begin(self, args, state, control, **kwargs):
        self.launch.begin_step(state.global_step)

    def on_step_end(self, args, state, control, **kwargs):
        control.should_save |= state.global_step in self.launch.save_at

    def on_train_begin(self, args, state, control, **kwargs):
        if self.launch.save_at_once:
            self.trainer._save_checkpoint(self.trainer.model, None)


def arguments(job, launch, **options):
    return {
        "output_dir": str(launch.folder),
        "use_cpu": True,
        "max_steps": job.steps,
        "learning_rate": 0.01,
        "per_device_train_batch_size": job.loader_options["batch_size"],
        "gradient_accumulation_steps": job.accumulation,
        "dataloader_num_workers": job.workers,
        "dataloader_persistent_workers": job.persistent,
        "dataloader_pin_memory": False,
        "accelerator_config": {"dispatch_batches": job.dispatch},
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "save_on_each_node": "two-nodes" in job.habits,
    } | options


def run(trainer, launch, rows_in):
    batches, steering, training_step = [], Steering(launch), trainer.training_step

    def recording_step(model, inputs, *args):
        batches.append((trainer.state.global_step, rows_in(inputs)))
        return training_step(model, inputs, *args)

    trainer.training_step, steering.trainer = recording_step, trainer
    if transformers.__version__ < "5" and not trainer.args.auto_find_batch_size:
        # These releases put the checkpoint's batch size back. Their users edit it out.
        loop, size = trainer._inner_training_loop, trainer.args.train_batch_size
        trainer._inner_training_loop = lambda batch_size, **options: loop(size, **options)
    trainer.add_callback(steering)
    trainer.remove_callback(transformers.PrinterCallback)
    resume = launch.resume if launch.resume in (None, True) else str(launch.resume)
    # transformers 4.46 cannot load its own random state on a newer torch without this.
    with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        trainer.train(resume_from_checkpoint=resume)
    return Trace(batches, weights_of(trainer.model))


def train(job, launch, *, data=None, kind=Trainer, callbacks=None, collator=None, **options):
    settings = TrainingArguments(**arguments(job, launch, **options))
    trainer = kind(
        Model(),
        settings,
        train_dataset=dataset(job) if data is None else data,
        eval_dataset=[{"row": 1}, {"row": 2}],
        callbacks=callbacks,
        data_collator=collator,
    )
    job.seed(launch)
    return run(trainer, launch, lambda inputs: inputs["row"].tolist())
