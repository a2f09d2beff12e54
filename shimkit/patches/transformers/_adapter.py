"""What the resume patches know of one call of `Trainer.train`, and where they keep a position.

The layout and the rows consumed go into `trainer_state.json`, which `Trainer` writes last, and
which any later save replaces. A rank's own file counts only if it has the stamp that is in there.
"""

import functools
import glob
import json
import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from shimkit._loaders.choosing import open_report
from shimkit._loaders.exchange import attempt
from shimkit._loaders.files import write_beside
from shimkit._loaders.formats import UNSTAMPED, read_entry
from shimkit._loaders.messages import Report
from shimkit._loaders.position import (
    KEY,
    Entry,
    Layout,
    Place,
    Position,
    Stamp,
    layout_in,
    new_entry,
)
from shimkit._loaders.prepared import MODULE, base_of, batches_per_step, place_of
from shimkit._loaders.protocols import reads_a_stream
from shimkit._loaders.sampling import sampling_of
from shimkit._loaders.sources import Source
from shimkit._loaders.tracker import track
from shimkit._streams.side_table import SideTable
from shimkit.patching import Patch, Upstream, temporarily

TRAINER = "transformers.trainer"
CALLBACKS = "transformers.trainer_callback"
LAYOUT = "transformers-resume-layout"
LENGTH = f"{LAYOUT}/batches in an epoch"
STATE_FILE = "trainer_state.json"
# What a resume reads, besides trainer_state.json. The last are DeepSpeed's.
RESUME_FILES = (
    *("model*.safetensors", "adapter_model.*", "pytorch_model*.bin", "optimizer*.*"),
    *("scheduler.pt", "scaler.pt", "rng_state*.pth", "global_step*/*_states.pt"),
)
_TORCH = "torch.utils.data.dataloader"
_WAY_ROUND = "set SHIMKIT_DISABLE='transformers-*' to resume as Trainer would"


class Rest(NamedTuple):
    """What was left of the resumed epoch, if that has been shared out anew."""

    source: Source
    epoch: int
    first_step: int


class Divided(int):
    """A count of steps that `Trainer` is about to divide by those of an epoch, with the result."""

    _results: dict[str, int]

    def __new__(cls, steps: int, quotient: int, remainder: int) -> "Divided":
        self = super().__new__(cls, steps)
        self._results = {"//": quotient, "%": remainder}
        return self

    def __floordiv__(self, other: int) -> int:
        return self._results.pop("//", int(self) // other)

    def __mod__(self, other: int) -> int:
        return self._results.pop("%", int(self) % other)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


@dataclass(eq=False)
class Run:
    trainer: Any
    checkpoint: str | None
    earlier_loader: Any  # That of the call before.
    first_loader: Any = None  # For the time before the callbacks are told of it.
    resumed_loader: Any = None  # What `skip_first_batches` made of it.
    # In the resumed epoch, the loop may count more batches than it has skipped.
    uncounted: tuple[int, int] = (0, 0)  # That epoch, and the difference.
    has_finished_an_epoch: bool = False
    has_accumulated: bool = False
    entry_to_save: Entry | None = None
    # After a change of layout, the step counter no longer tells the epoch.
    is_recounted: bool = False
    rest: Rest | None = None
    is_reported: bool = False
    is_recalling: bool = False

    @property
    def loader(self) -> Any:
        told = self.trainer.callback_handler.train_dataloader
        return self.first_loader if told is self.earlier_loader else told

    @property
    def has_a_loader(self) -> bool:
        """Say whether it is torch's or accelerate's, and not something of the job's own."""
        return hasattr(base_of(self.loader), "_index_sampler")

    @property
    def reads_a_stream(self) -> bool:
        return self.has_a_loader and reads_a_stream(self.loader)

    @property
    def length(self) -> int | None:
        """Return what `Trainer` was last told. To ask again may set a job's own sampler running."""
        self.is_recalling = True
        try:
            return len(self.loader)
        except (AttributeError, TypeError):
            return None
        finally:
            self.is_recalling = False

    @property
    def has_length(self) -> bool:
        return self.length is not None

    @property
    def place(self) -> Place:
        return place_of(self.loader, self.trainer.args.gradient_accumulation_steps)

    @property
    def rows_per_batch(self) -> int:
        """Return the rows that a reading rank takes for each batch of the loop."""
        return self.place.layout.batch_size * batches_per_step(self.loader)

    def batches_per_epoch(self) -> int:
        """Return what `state.epoch` takes for an epoch's length. For a stream it is made up."""
        args = self.trainer.args
        made_up = int(args.max_steps * args.gradient_accumulation_steps)
        return made_up if (length := self.length) is None else length

    def position(self) -> Position | None:
        """Return the epoch and the rows consumed in it, which follow from `state.epoch`."""
        state, (process, rank, layout) = self.trainer.state, self.place
        is_finished = not self.has_length and state.global_step >= state.max_steps
        place = decode(state.epoch or 0, self.batches_per_epoch(), is_finished)
        if rest := self.rest_in_hand:
            place = rest.epoch, (state.global_step - rest.first_step) * layout.accumulation
        if not place:
            return None
        epoch, batches = place
        batches -= self.uncounted[1] if epoch == self.uncounted[0] else 0
        recounted: dict[str, Any] = (
            {LAYOUT: {"is_shared_out": bool(rest)}} if self.is_recounted else {}
        )
        return Position(
            process,
            rank,
            epoch=epoch,
            rows=batches * self.rows_per_batch,
            sampling=None if self.reads_a_stream else sampling_of(base_of(self.loader)),
            extras={LENGTH: self.length} | recounted,
        )

    @property
    def rest_in_hand(self) -> Rest | None:
        epoch = math.floor(self.trainer.state.epoch or 0)
        return self.rest if self.rest and self.rest.epoch == epoch else None

    @functools.cached_property
    def saved_state(self) -> dict[str, Any]:
        return read_json(self.checkpoint, STATE_FILE)

    @functools.cached_property
    def saved_entry(self) -> Entry | None:
        return entry_in(self.saved_state)

    def report(self, entry: Entry | None = None) -> Report:
        """Return the report on this resume. The first call opens it, from `entry` if given."""
        base = base_of(self.loader)
        if not self.is_reported:
            self.is_reported, entry = True, entry or self.saved_entry
            if entry is None and (counted := self.position()):
                entry = new_entry(UNSTAMPED, self.place.layout, [counted])
            open_report(base, self.place, entry, None, is_first=True)
            track(base).report.is_same_layout &= bool(self.saved_entry)
        return track(base).report

    def saved_layout(self) -> Layout:
        """Return the layout of the job that saved, as far as that can be told."""
        if self.saved_entry:
            return layout_in(self.saved_entry)
        layout, batch_size = self.place.layout, self.saved_state.get("train_batch_size")
        if batch_size and batch_size != self.trainer._train_batch_size:
            layout = layout._replace(batch_size=batch_size)
        # A node without a shared file system has only the files of its own ranks.
        files = len(glob.glob("rng_state*.pth", root_dir=self.checkpoint))
        known = (0, self.trainer.args.world_size, int(os.environ.get("LOCAL_WORLD_SIZE", 0)))
        return layout if files in known else layout._replace(ranks=files)

    def write(self, name: str, position: Position, trial: Any, patch_id: str) -> None:
        """Add this rank's file to the checkpoint that `Trainer` is about to save."""
        step = self.trainer.state.global_step
        folder = os.path.join(self.trainer._get_output_dir(trial=trial), f"checkpoint-{step}")
        entry = new_entry(Stamp(attempt=attempt(), save=step), self.place.layout, [position])
        write_beside(os.path.join(folder, name), entry, patch_id)

    def read(self, name: str) -> Entry:
        """Return a rank's file, or raise `ValueError` with the reason why it does not count."""
        import torch

        if not os.path.exists(path := os.path.join(self.checkpoint or "", name)):
            raise ValueError(f"{path} is missing")
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:
            kind = type(error).__name__
            raise ValueError(
                f"{path} is damaged, or holds more than plain data ({kind})"
            ) from error
        if (
            not self.saved_entry
            or not isinstance(saved, dict)
            or saved.get("stamp") != self.saved_entry["stamp"]
        ):
            raise ValueError(f"{path} is from another save, or from an older shimkit")
        return read_entry(saved, _WAY_ROUND)


def entry_in(trainer_state: dict[str, Any]) -> Entry | None:
    control = (trainer_state.get("stateful_callbacks") or {}).get("TrainerControl")
    if not (isinstance(control, dict) and KEY in control):
        return None
    entry = read_entry(control[KEY], _WAY_ROUND)
    return entry if entry["stamp"]["save"] == trainer_state.get("global_step") else None


def order_file(process: int | str) -> str:
    return f"shimkit_order_{process}.pt"


def decode(epoch: float, length: int, is_finished: bool) -> tuple[int, int] | None:
    """Return the epoch and the batches done in it, unless `epoch` is not what `Trainer` writes."""
    if epoch == 1 and is_finished:  # A run that has ended within a stream's first epoch.
        return 0, length
    whole = math.floor(epoch)
    batches = (epoch - whole) * length
    # The sum was rounded to the precision of `epoch`.
    is_a_count = abs(batches - round(batches)) <= min(0.25, 4 * math.ulp(epoch) * length)
    return (whole, round(batches)) if is_a_count else None


def read_json(folder: str | None, name: str) -> dict[str, Any]:
    """Return a checkpoint's file, or nothing if that is missing or damaged."""
    try:
        with open(os.path.join(folder or os.devnull, name), encoding="utf-8") as file:
            content = json.load(file)
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


_runs: list[Run] = []
_lengths: SideTable[list[int]] = SideTable(list)  # By torch's loader.


def run_of(part: Any) -> Run | None:
    """Find the run by its trainer, its state, its callback handler or a training loader."""
    for run in _runs:
        trainer = run.trainer
        parts = (trainer, trainer.state, trainer.callback_handler, run.loader, run.resumed_loader)
        if any(part is each for each in parts):
            return run
    return None


def follow_runs(patch: Patch) -> None:
    """Declare the wrappers that keep a `Run` for each call. They run once for all such patches."""
    patch.wraps(TRAINER, "Trainer.train", inside=("transformers-half-written",))(_train)
    patch.wraps(TRAINER, "Trainer._save_checkpoint")(_save_checkpoint)
    patch.wraps(CALLBACKS, "TrainerState.save_to_json")(_save_state)
    patch.wraps(MODULE, "skip_first_batches")(_skip_first_batches)
    patch.wraps(_TORCH, "DataLoader.__len__", inside=("accelerate-resume-layout",))(_length)


def _length(upstream: Upstream, self: Any) -> int:
    if not _runs:
        return int(upstream(self))
    known = _lengths[self]
    if not (known and any(run.is_recalling for run in _runs)):
        known[:] = [upstream(self)]
    return known[0]


def _train(
    upstream: Upstream, self: Any, resume_from_checkpoint: Any = None, *a: Any, **k: Any
) -> Any:
    from transformers.trainer_utils import get_last_checkpoint

    checkpoint = resume_from_checkpoint or None
    if checkpoint is True:
        checkpoint = get_last_checkpoint(self.args.output_dir)
    run = Run(self, checkpoint, self.callback_handler.train_dataloader)

    def note_loader(get_loader: Upstream, *args: Any, **kwargs: Any) -> Any:
        run.first_loader = get_loader(*args, **kwargs)
        return run.first_loader

    _runs.append(run)
    try:
        with temporarily(self, "get_train_dataloader", note_loader, once=True):
            return upstream(self, resume_from_checkpoint, *a, **k)
    finally:
        _runs.remove(run)


def _save_checkpoint(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    run = run_of(self)
    if not (run and run.has_a_loader and (position := run.position())):
        return upstream(self, *args, **kwargs)
    if run.checkpoint and self.state.global_step == run.saved_state.get("global_step"):
        self._load_rng_state(run.checkpoint)  # Trainer does so only with the first batch.
    stamp = Stamp(attempt=attempt(), save=self.state.global_step)
    run.entry_to_save = new_entry(stamp, run.place.layout, [position])
    try:
        return upstream(self, *args, **kwargs)
    finally:
        run.entry_to_save = None


def _save_state(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    run, control = run_of(self), (self.stateful_callbacks or {}).get("TrainerControl")
    if run and run.entry_to_save and isinstance(control, dict):
        control[KEY] = run.entry_to_save  # Trainer reads two other keys, and renews this dict.
    return upstream(self, *args, **kwargs)


def _skip_first_batches(upstream: Upstream, dataloader: Any, num_batches: int = 0) -> Any:
    rest = upstream(dataloader, num_batches)
    if run := run_of(dataloader):
        run.resumed_loader = rest
    return rest
