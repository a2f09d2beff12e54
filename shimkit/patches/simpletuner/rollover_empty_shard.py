"""A rank that the re-split between two epochs leaves with no samples is not told so."""

import contextlib
import functools
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from shimkit._shards.message import Reporter
from shimkit.patching import Patch, Seen, Upstream, Window, temporarily

PATCH = Patch(
    "simpletuner-rollover-empty-shard",
    topic="shards",
    symptom="With crop_aspect=random or vae_cache_clear_each_epoch, a rank can enter an epoch with "
    'no samples. It fails later with "No images found in the dataset", and its peers wait for it.',
    cause="Trainer._epoch_rollover re-buckets the dataset and splits it between the ranks again. "
    "Start-up checks the result of that split, and the rollover does not.",
    cure="The empty rank raises EmptyShardError right after the split, before the VAE cache is "
    "rebuilt, and names the dataset, the epoch and the remedies.",
    window=Window("2.2.0", "4.6.0", fixed="4.6.1"),
    upstream="https://github.com/bghira/SimpleTuner/pull/2995",
    needs=("torch", "torchaudio", "torchvision"),
)

SPLIT = "split_buckets_between_processes"
PHRASE = "Dataset produced no usable samples"  # Start-up's words, which alerts already match.


@PATCH.wraps("simpletuner.helpers.training.trainer", "Trainer._epoch_rollover")
def _check_each_resplit(upstream: Upstream, self: Any, epoch: int) -> Any:
    from simpletuner.helpers.training.state_tracker import StateTracker

    # The check goes on each instance, not on the base class, so that it sees the work of a
    # subclass that tops its shard up after super(). Start-up's split never meets it.
    with contextlib.ExitStack() as checks:
        for name, backend in StateTracker.get_data_backends().items():
            if hasattr(metadata := backend.get("metadata_backend"), SPLIT):
                check = functools.partial(_check, self, name, backend, epoch)
                checks.enter_context(temporarily(metadata, SPLIT, functools.partial(_then, check)))
        return upstream(self, epoch)


def _then(check: Callable[[], None], split: Upstream, /, *args: Any, **kwargs: Any) -> Any:
    result = split(*args, **kwargs)
    check()
    return result


def _check(trainer: Any, name: str, backend: dict[str, Any], epoch: int) -> None:
    if samples_in(backend) or not _is_trained_on(trainer, name, backend.get("config", {}), epoch):
        return
    remedies = ["use fewer GPUs", "add more samples to the dataset"]
    # Older rollovers ignore this option.
    version = getattr(sys.modules["simpletuner"], "__version__", None)
    if Window("0", "4.5.2").place(version, "") == "after":
        remedies.append("pass --allow_dataset_oversubscription, which pads short buckets")
    causes = (
        "re-bucketing, as under crop_aspect=random, made buckets too small to reach every rank",
        "samples were filtered out of the cache since the last split",
    )
    place = (trainer.accelerator.process_index, trainer.accelerator.num_processes)
    detail = f"(id={name}) {PHRASE} for this rank when it was split again."
    raise Reporter(PATCH.id, "SimpleTuner", place, causes, remedies).error(epoch, detail)


def samples_in(backend: dict[str, Any]) -> int:
    # Not len(metadata_backend): that counts full batches, and a short bucket still trains.
    return sum(map(len, backend["metadata_backend"].aspect_ratio_bucket_indices.values()))


def _is_trained_on(trainer: Any, name: str, config: dict[str, Any], epoch: int) -> bool:
    held_out = getattr(trainer.config, "eval_dataset_id", None)
    if name in (held_out if isinstance(held_out, list) else [held_out]):
        return False
    if config.get("probability") == 0:
        return False
    # The trainer imports this module on the releases that can schedule datasets.
    schedule = sys.modules.get("simpletuner.helpers.data_backend.runtime.schedule")
    if schedule is None:
        return True
    return bool(schedule.dataset_is_active(name, config, epoch_hint=epoch, update_state=False)[0])


@PATCH.reproducer
def _reproduce() -> Seen:
    import simpletuner.helpers.training.trainer  # noqa: F401

    from shimkit._rigs.ranks import results_of, run_ranks

    with tempfile.TemporaryDirectory() as folder:
        _, last_rank = run_ranks(functools.partial(_shrink_until_empty, folder))
    if last_rank.kind == "raised" and PHRASE in last_rank.value:
        return Seen(False, f"rank 1 stops at the rollover with {last_rank.error}: {PHRASE}")
    (epoch,) = results_of([last_rank])
    if epoch is None:
        raise RuntimeError("rank 1 still holds samples of a dataset that has none")
    return Seen(True, f"rank 1 enters epoch {epoch} with no samples, and no error")


def _shrink_until_empty(folder: str, rank: int) -> int | None:
    """Return the epoch that this rank enters with no samples."""
    from shimkit._rigs.simpletuner_job import Job

    job = Job(folder)
    backend = job.add_dataset("photos", [2])
    # One image for two ranks is enough, unless an old accelerate hands it to both.
    for epoch, images in ((2, 1), (3, 0)):
        job.set_images("photos", [images])
        job.trainer._epoch_rollover(epoch)
        if not samples_in(backend):
            return epoch
    return None
