"""Builds the user's stream afresh, for any rank."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shimkit._streams.shared_seeds import as_another_rank
from shimkit._verify import kinds
from shimkit._verify.errors import CannotVerifyError
from shimkit._verify.inner_steps import Tap, open_tap
from shimkit._verify.reader import Reader, as_loader, passes_batches_on


class Pipeline:
    """The user's `build`, with the job that it is for."""

    def __init__(
        self, build: Callable[..., Any], ranks: int, workers: int, batch_size: int, timeout: int
    ) -> None:
        self.ranks = ranks
        self._build = build
        self._takes_rank = _takes_rank(build)
        self._tap: Tap | None = None
        self._workers = workers
        self._batch_size = batch_size
        one, other = self._call(0, ranks), self._call(0, ranks)
        # A global dataset is the same object in each build, and must not keep what we do to it.
        self._is_shared = one is other or not _changeable(one).isdisjoint(_changeable(other))
        loader = kinds.inner_loader(one)
        self.drops_last = bool(getattr(loader, "drop_last", False))
        self.pads_ranks = any(map(kinds.is_distributed_sampler, kinds.parts_of(one)))
        self.sample = one  # To look at, and never to read.
        self.shows_rows = loader is None or passes_batches_on(self._stream(0, 1), timeout)

    def at(self, tap: Tap) -> "Pipeline":
        """Return the part of the pipeline up to `tap`, read by as many workers."""
        part, loader = copy.copy(self), kinds.inner_loader(self.sample)
        part._tap, part.drops_last, part.pads_ranks = tap, False, False
        part._workers = self._workers if loader is None else loader.num_workers
        return part

    def open_loader(self, rank: int, ranks: int) -> Any:
        """Return a rank's stream as a trainer would have it, or None if no loader can read it."""
        return as_loader(self._stream(rank, ranks), self._workers, self._batch_size)

    def open(self, rank: int) -> Reader:
        stream = self._stream(rank, self.ranks)
        return Reader(stream, self._workers, self._batch_size, shows_rows=self.shows_rows)

    def open_unsplit(self) -> Reader:
        """Open `build(0, 1)` for one reader, so that nothing is split or dropped."""
        stream = self._stream(0, 1)
        # A dataset of the user's own may count on being in a worker.
        workers = 0 if kinds.is_from_datasets(stream) else min(self._workers, 1)
        if (loader := kinds.inner_loader(stream)) is not None:
            workers, loader.num_workers = 0, min(loader.num_workers, 1)
            for part in kinds.parts_of(loader):
                if vars(part).get("drop_last") is True:
                    vars(part)["drop_last"] = False  # A loader refuses an ordinary assignment.
        return Reader(stream, workers, 1, shows_rows=self.shows_rows)

    @as_another_rank()
    def _call(self, rank: int, world_size: int) -> Any:
        return self._build(rank, world_size) if self._takes_rank else self._build()

    def _stream(self, rank: int, world_size: int) -> Any:
        stream = self._whole_stream(rank, world_size)
        return stream if self._tap is None else open_tap(stream, self._tap)

    @as_another_rank()
    def _whole_stream(self, rank: int, world_size: int) -> Any:
        stream = self._call(rank, world_size)
        kind = type(stream).__name__
        if isinstance(stream, Mapping):
            names = ", ".join(map(repr, stream))
            raise CannotVerifyError(f"build returned a {kind}: pick one of {names}")
        is_readable = isinstance(stream, Iterable) or kinds.is_torch_dataset(stream)
        if isinstance(stream, str) or not is_readable:
            what = "None" if stream is None else f"a {kind}"
            raise CannotVerifyError(f"build returned {what}, and not a dataset, loader or iterable")
        if self._is_shared:
            try:
                stream = copy.deepcopy(stream)
            except TypeError:
                raise CannotVerifyError("build has to make a new stream for each call") from None
        if self._takes_rank or world_size == 1:
            return stream
        if not kinds.is_from_datasets(stream):
            raise CannotVerifyError(
                f"a {kind} cannot be split between ranks for you: give build the parameters "
                "(rank, world_size), and return that rank's stream"
            )
        from datasets.distributed import split_dataset_by_node

        return split_dataset_by_node(stream, rank, world_size)


def _changeable(stream: Any) -> set[int]:
    """Return the ids of the parts that reading, loading or `set_epoch` may change."""
    return {
        id(part)
        for part in kinds.parts_of(stream)
        if kinds.is_loader(part) or hasattr(part, "load_state_dict") or hasattr(part, "set_epoch")
    }


def _takes_rank(build: Callable[..., Any]) -> bool:
    if not callable(build):
        raise CannotVerifyError(
            f"build must be a function that makes the stream, and not a {type(build).__name__}"
        )
    signature = inspect.signature(build)

    def accepts(*arguments: int) -> bool:
        try:
            signature.bind(*arguments)
        except TypeError:
            return False
        return True

    # With defaults, only the name tells `(rank=0, world_size=1)` from `(path, split="train")`.
    if accepts(0, 1) and (not accepts(0) or "rank" in next(iter(signature.parameters))):
        return True
    if accepts():
        return False
    raise CannotVerifyError(f"build takes {signature}, where (rank, world_size) or () is needed")
