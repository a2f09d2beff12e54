"""`Trainer` ends an epoch on each rank by itself, so uneven shards hang or drift apart.

The ranks agree on the training loader's length, and vote on each batch (`_shards/lockstep.py`).
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shimkit._shards.collectives import has_peers
from shimkit._shards.lockstep import (
    Lockstep,
    in_lockstep,
    reads_ahead_of_base,
    shortest_length,
    vote_below_read_ahead,
)
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "transformers-even-epochs",
    topic="shards",
    opt_in=True,
    symptom="When one rank has fewer batches than another, train() hangs at the end of the epoch, "
    "or the ranks drift into different epochs.",
    cause="Unless rank 0 dispatches the batches, each rank ends an epoch when its own loader does.",
    cure="Ends each training epoch on all ranks where the first runs out, and says once what went "
    "unread. Adds one vote a batch, on a Gloo group of its own.",
    window=Window("4.46.1", fault_is_older=True),
    upstream="https://github.com/huggingface/datasets/issues/6719",
    needs=("accelerate", "torch"),
)

_LOADERS, _EVENTS = "accelerate.data_loader", "transformers.trainer_callback"
# They choose the loader and the batch that a resumed pass starts from; the vote follows that.
_RESUME_PATCHES = ("transformers-replay", "transformers-resume-epoch", "transformers-seek")


@dataclass
class _Run:
    handler: Any
    loaders: list[Any] = field(default_factory=list)  # The training loader, and a resume's copy.
    length: int | None = None
    # Only the trainer's own passes vote: a callback may look into the loader on one rank alone.
    is_opening_epoch: bool = False


_runs: list[_Run] = []


class _OwnLoader(Lockstep):
    """Stands for a training loader that is not accelerate's."""

    @property  # type: ignore[misc,unused-ignore]
    def __class__(self) -> Any:
        return self.__wrapped__.__class__

    def __iter__(self) -> Iterator[Any]:
        run = _run_of(self)
        loader = self.__wrapped__
        return in_lockstep(loader, PATCH.id) if run and run.is_opening_epoch else iter(loader)

    def __len__(self) -> int:
        return _at_most_shortest(self, len(self.__wrapped__))


def _run_of(loader: Any) -> _Run | None:
    return next((run for run in _runs if any(loader is each for each in run.loaders)), None)


def _at_most_shortest(loader: Any, length: int) -> int:
    """Trainer takes the number of steps, and so the learning rate, from the length."""
    run = _run_of(loader)
    return min(length, run.length) if run and run.length is not None else length


def _adopt(run: _Run, loader: Any) -> Any:
    if not reads_ahead_of_base(loader):
        loader = _OwnLoader(loader)
    run.loaders.append(loader)
    return loader


def _adopt_training_loader(run: _Run, upstream: Upstream) -> Any:
    from accelerate.data_loader import DataLoaderDispatcher
    from transformers.trainer_utils import has_length

    loader = upstream()
    if isinstance(loader, DataLoaderDispatcher | Lockstep) or _run_of(loader):
        return loader
    run.length = shortest_length(len(loader) if has_length(loader) else None, PATCH.id)
    return _adopt(run, loader)


@PATCH.wraps("transformers.trainer", "Trainer._inner_training_loop")
def _inner_training_loop(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.args.world_size == 1 or not has_peers():
        return upstream(self, *args, **kwargs)
    run = _Run(self.callback_handler)
    _runs.append(run)
    try:
        # On the instance, so that a subclass's own loader is seen too.
        adopt = functools.partial(_adopt_training_loader, run)
        with temporarily(self, "get_train_dataloader", adopt, once=True):
            return upstream(self, *args, **kwargs)
    finally:
        _runs.pop()


@PATCH.wraps(_EVENTS, "CallbackHandler.on_epoch_begin")
def _on_epoch_begin(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    control = upstream(self, *args, **kwargs)
    if _runs and _runs[-1].handler is self:
        _runs[-1].is_opening_epoch = True
    return control


@PATCH.wraps(_EVENTS, "CallbackHandler.on_step_begin")
@PATCH.wraps(_EVENTS, "CallbackHandler.on_epoch_end")
def _once_epoch_is_open(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> Any:
    if _runs and _runs[-1].handler is self:
        _runs[-1].is_opening_epoch = False
    return upstream(self, *args, **kwargs)


@PATCH.wraps(_LOADERS, "DataLoaderShard.__iter__", inside=_RESUME_PATCHES)
def _iterate(upstream: Upstream, self: Any) -> Iterator[Any]:
    run = _run_of(self)
    batches: Iterator[Any] = upstream(self)
    votes = run and run.is_opening_epoch
    return vote_below_read_ahead(self, batches, PATCH.id) if votes else batches


@PATCH.wraps(_LOADERS, "DataLoaderAdapter.__len__")
def _length(upstream: Upstream, self: Any) -> int:
    return _at_most_shortest(self, upstream(self))


@PATCH.wraps(_LOADERS, "skip_first_batches", inside=_RESUME_PATCHES)
def _skip_first_batches(upstream: Upstream, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    rest = upstream(dataloader, *args, **kwargs)
    run = _run_of(dataloader)
    return _adopt(run, rest) if run and not _run_of(rest) else rest


@PATCH.reproducer
def _reproduce() -> Seen:
    import torch
    from transformers import Trainer, TrainingArguments

    from shimkit._rigs.ranks import results_of, run_ranks

    class OwnLoader(Trainer):  # type: ignore[misc,unused-ignore]
        def get_train_dataloader(self) -> Any:
            rows: Any = [{"input": torch.ones(1)}] * (4 - 2 * self.args.process_index)
            return torch.utils.data.DataLoader(rows)

        def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            return model(**inputs).sum()

    def train(rank: int) -> Any:
        arguments = TrainingArguments(
            "out", use_cpu=True, max_steps=4, save_strategy="no", report_to=[], disable_tqdm=True
        )
        trainer = OwnLoader(torch.nn.Linear(1, 1), arguments)
        trainer.train()
        return round(trainer.state.epoch or 0)

    epochs = results_of(run_ranks(train))
    if epochs not in ([1, 2], [2, 2]):
        raise RuntimeError(f"neither the fault nor the cure: {epochs}")
    text = f"with 4 and 2 batches, the ranks have done {epochs[0]} and {epochs[1]} epochs at step 4"
    return Seen(epochs == [1, 2], text)
