"""A prepared loader hands a loaded state on, and takes no notice of it itself."""

from collections.abc import Iterator
from typing import Any

from shimkit._loaders.choosing import upstreams_position
from shimkit._loaders.messages import is_first_process, log
from shimkit._loaders.prepared import MODULE, base_of, batches_in_a_peek, is_dispatched
from shimkit._loaders.protocols import batch_size_of
from shimkit._loaders.sources import StateSource
from shimkit._loaders.torchdata_state import FINISHED, is_loader_state, stream_epochs_in
from shimkit._loaders.tracker import track
from shimkit._streams.readers import streams_in
from shimkit.patches.accelerate._adapter import has_state
from shimkit.patching import Patch, Seen, Upstream, Window

PATCH = Patch(
    "accelerate-resume-epoch",
    topic="resume",
    symptom="A stateful loader that was saved after its first epoch goes on in epoch 0. One that "
    "was saved straight after a load starts over.",
    cause="Loading changes neither the loader's epoch nor the state that it reports.",
    cure="Goes on in the state's epoch, reports the loaded state, and makes later epochs whole.",
    window=Window("1.0.0", fault_is_older=True),
    requires=("torchdata-resumed-pass",),
    needs=("datasets", "torch", "torchdata"),
)

_ORDER = ("accelerate-empty-shard", "accelerate-resume-ranks")
_LEFT = {"has_left_pass": True}  # The loop over the pass had run to its end before the save.


@PATCH.wraps(MODULE, "DataLoaderAdapter.load_state_dict", outside=("accelerate-resume-ranks",))
def take_over_the_state(upstream: Upstream, self: Any, state_dict: Any) -> Any:
    if not (has_state(self) and is_loader_state(state_dict)):
        return upstream(self, state_dict)
    base, tracker = base_of(self), track(base_of(self))
    is_rolling_back = tracker.epoch is not None
    tracker.resume(None)
    result = upstream(self, state_dict)
    if (source := tracker.source) is None:
        position = upstreams_position(state_dict, batch_size_of(base))
        tracker.resume(
            source := StateSource(base, position, PATCH.id), peek=batches_in_a_peek(self)
        )
    self.dl_state_dict = dict(source.position.state or state_dict)
    if tracker.epoch is None:
        tracker.epoch = max(stream_epochs_in(self.dl_state_dict), default=None)
    if tracker.epoch is not None:
        epoch = tracker.epoch + self.dl_state_dict[FINISHED]
        self.iteration = epoch if is_rolling_back else max(epoch, self.iteration)
    return result


@PATCH.wraps(MODULE, "DataLoaderShard.__iter__", outside=_ORDER)
@PATCH.wraps(MODULE, "DataLoaderDispatcher.__iter__", outside=_ORDER)
def finish_the_saved_epoch(upstream: Upstream, self: Any) -> Iterator[Any]:
    return _batches(upstream, self) if has_state(self) else upstream(self)


def _batches(upstream: Upstream, loader: Any) -> Iterator[Any]:
    tracker = track(base_of(loader))
    if _has_nothing_left(loader):
        if is_first_process():
            log(
                PATCH.id,
                f"The loaded state is from the end of epoch {loader.iteration}, so this pass is "
                "empty. To read that epoch again, do not load the loader's state.",
            )
        loader.iteration += 1
        return
    tracker.epoch = loader.iteration
    tracker.extras.pop(PATCH.id, None)
    yield from upstream(loader)
    tracker.extras[PATCH.id] = _LEFT


def _has_nothing_left(loader: Any) -> bool:
    """Say whether the loop re-enters the saved epoch, after a save at that epoch's end."""
    tracker = track(base_of(loader))
    loaded = tracker.loaded
    if not (loaded and loaded.has_ended and loader.iteration == tracker.epoch):
        return False
    # Behind a dispatcher, only rank 0's stream tells the epoch, and the ranks must not disagree.
    if loaded.epoch is None and is_dispatched(loader):
        return False
    # A save from after the loop may be for a warm start, so do as upstream: only a stream is empty.
    return PATCH.id not in loaded.extras or bool(streams_in(loader.dataset))


@PATCH.reproducer
def resume_in_the_second_epoch() -> Seen:
    from shimkit._rigs.accelerate_job import epoch_after_resume
    from shimkit._rigs.reproducing import judge

    epoch = epoch_after_resume(1)
    return judge(epoch, healthy=1, faulty=epoch == 0, text=f"saved in epoch 1, it reads {epoch}")
