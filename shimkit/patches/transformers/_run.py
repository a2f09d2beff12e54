"""What the resume patches know of one call of `Trainer.train`."""

import glob
import json
import os
from dataclasses import dataclass
from typing import Any

from shimkit._streams.loader_state import FORMAT, Layout, layout_of
from shimkit.patching import Patch, Upstream

TRAINER = "transformers.trainer"
CALLBACKS = "transformers.trainer_callback"
LOADERS = "accelerate.data_loader"
ACCUMULATION = "number of accumulation steps"
LAYOUT_FILE = "shimkit_layout.json"


@dataclass(eq=False)
class Run:
    trainer: Any
    checkpoint: str | None
    resumed_loader: Any = None  # What `skip_first_batches` made of the training loader.

    @property
    def loader(self) -> Any:
        return self.trainer.callback_handler.train_dataloader

    def reads_a_stream(self) -> bool:
        from torch.utils.data import DataLoader, IterableDataset

        loader = self.loader
        return isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)

    def has_length(self) -> bool:
        from transformers.trainer_utils import has_length

        return bool(has_length(self.loader))

    def batches_per_epoch(self) -> int:
        """Return what `state.epoch` takes for an epoch's length. For a stream it is made up."""
        args = self.trainer.args
        if self.has_length():
            return len(self.loader)
        return int(args.max_steps * args.gradient_accumulation_steps)

    def layout(self) -> Layout:
        args = self.trainer.args
        return layout_of(self.loader, args.world_size) | {
            ACCUMULATION: args.gradient_accumulation_steps
        }

    def saved_layout(self) -> Layout:
        """Return the layout of the job that saved the checkpoint, as far as it can be told."""
        saved = read_json(self.checkpoint, LAYOUT_FILE)
        if saved.get("format") == FORMAT:
            return dict(saved["layout"])
        batch_size = read_json(self.checkpoint, "trainer_state.json").get("train_batch_size")
        layout: Layout = {}
        if batch_size and batch_size != self.trainer._train_batch_size:
            layout["batch size"] = batch_size
        # A node without a shared file system has only the files of its own ranks.
        ranks = len(glob.glob("rng_state*.pth", root_dir=self.checkpoint))
        if ranks and ranks != int(os.environ.get("LOCAL_WORLD_SIZE", 0)):
            layout["world size"] = ranks
        return layout

    def new_checkpoint_folder(self, trial: Any) -> str:
        """Make the folder that the trainer is about to save in."""
        name = f"checkpoint-{self.trainer.state.global_step}"
        folder = os.path.join(self.trainer._get_output_dir(trial=trial), name)
        os.makedirs(folder, exist_ok=True)
        return folder


_runs: list[Run] = []


def follow_runs(patch: Patch) -> None:
    """Declare the wrapper that makes a `Run` for each call. It runs once for all such patches."""
    patch.wraps(TRAINER, "Trainer.train", inside=("transformers-half-written",))(_train)


def run_of(part: Any) -> Run | None:
    """Find the run by its trainer, its callback handler or one of its training loaders."""
    for run in _runs:
        handler = run.trainer.callback_handler
        if id(part) in map(id, (handler, run.trainer, run.loader, run.resumed_loader)):
            return run
    return None


def read_json(folder: str | None, name: str) -> dict[str, Any]:
    """Return a checkpoint's file, or nothing if that is missing or damaged."""
    try:
        with open(os.path.join(folder or os.devnull, name), encoding="utf-8") as file:
            content = json.load(file)
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _train(
    upstream: Upstream, self: Any, resume_from_checkpoint: Any = None, *a: Any, **k: Any
) -> Any:
    from transformers.trainer_utils import get_last_checkpoint

    checkpoint = resume_from_checkpoint or None
    if checkpoint is True:
        checkpoint = get_last_checkpoint(self.args.output_dir)
    run = Run(self, checkpoint)
    _runs.append(run)
    try:
        return upstream(self, resume_from_checkpoint, *a, **k)
    finally:
        _runs.remove(run)
