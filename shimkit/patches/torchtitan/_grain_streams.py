"""The guard from torchtitan 0.4, whose loader is a Grain pipeline with a prefetch thread."""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from shimkit._core.errors import EmptyShardError
from shimkit.patches.torchtitan._spin import Streak, reporter_at
from shimkit.patching import Upstream


@dataclass
class _Stream:
    place: tuple[int, int]
    window: int
    kept: int = 0
    read_since_kept: int = 0
    streak: Streak = field(default_factory=Streak)
    dry_epoch: int | None = None

    def keep(self, row: Any) -> bool:
        self.kept += 1
        self.read_since_kept = 0
        return True


_streams: WeakKeyDictionary[Any, _Stream] = WeakKeyDictionary()  # By Hugging Face dataset.
_streams_of_loader: WeakKeyDictionary[Any, list[_Stream]] = WeakKeyDictionary()
_being_built: ContextVar[list[_Stream]] = ContextVar("shimkit_torchtitan_streams")


def collect_streams(upstream: Upstream, self: Any, *args: Any, **kwargs: Any) -> None:
    token = _being_built.set(_streams_of_loader.setdefault(self, []))
    try:
        upstream(self, *args, **kwargs)
    finally:
        _being_built.reset(token)


def count_kept_rows(upstream: Upstream, self: Any, dataset: Any, **kwargs: Any) -> Any:
    built = upstream(self, dataset, **kwargs)
    policy, rows = kwargs.get("dataset_iteration_policy"), getattr(dataset, "_dataset", None)
    if policy is None or not policy.repeat or not hasattr(rows, "set_epoch"):
        return built
    window = policy.streaming_shuffle_buffer_size if policy.shuffle else 0
    stream = _streams[rows] = _Stream((policy.dp_rank, policy.dp_world_size), window)
    _being_built.get([]).append(stream)
    # A filter has no state of its own, so checkpoints are as they were.
    return built.filter(stream.keep)


def watch_cursor(upstream: Upstream, self: Any) -> Any:
    """Upstream begins a new pass inside `__next__`, so there is no hook that runs less often."""
    stream, epoch = _streams.get(self._dataset), self._epoch
    if stream is None:
        return upstream(self)
    try:
        row = upstream(self)
    except StopIteration:
        stream.dry_epoch = self._epoch
        raise
    stream.read_since_kept += 1
    if self._epoch != epoch:
        streak = stream.streak
        streak.begin_pass(self._epoch, stream.kept)
        # Rows reach the filters only once they have left the shuffle window.
        if streak.is_hopeless() and stream.read_since_kept > 2 * stream.window:
            detail = f"This data-parallel rank kept no row from {streak.passes} passes in a row."
            raise reporter_at(stream.place).error(streak.first_epoch if stream.kept else 0, detail)
    return row


def refuse_to_end(upstream: Upstream, self: Any) -> Any:
    """Raise here and not in the cursor: the rows already buffered may see the job to its end."""
    batches, streams = upstream(self), _streams_of_loader.get(self)
    return _Endless(batches, streams) if streams else batches


class _Endless(Iterator[Any]):
    """Upstream's iterator, with its `get_state` and `close`, but for how it ends."""

    def __init__(self, batches: Iterator[Any], streams: list[_Stream]) -> None:
        self._batches, self._streams = batches, streams

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            if error := self._error():
                raise error from None
            raise

    def _error(self) -> EmptyShardError | None:
        for stream in self._streams:
            if stream.dry_epoch is not None:
                detail = "A repeating stream gave this data-parallel rank no row in a whole pass."
                return reporter_at(stream.place).error(
                    stream.dry_epoch if stream.kept else 0, detail
                )
        return None
